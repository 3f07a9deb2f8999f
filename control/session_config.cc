#include "control/session_config.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

absl::Status CheckSessionName(std::string_view name) {
  constexpr size_t kLongest = 1024;
  if (!name.empty() && name.size() <= kLongest && IsUtf8(name)) return absl::OkStatus();
  return Invalid("a session's name is 1 to ", kLongest, " bytes of UTF-8, unlike ", Quoted(name));
}

absl::StatusOr<v1::SessionConfig> MakeSessionConfig(const SessionOptions& options) {
  FERRY_RETURN_IF_ERROR(DeviceFilters::Parse(options.filters).status());
  v1::SessionConfig config;
  config.mutable_filters()->Add(options.filters.begin(), options.filters.end());
  config.set_isolated(options.isolated);
  config.set_fail_fast(options.fail_fast);
  if (options.lease) {
    config.set_lease_ms(absl::ToInt64Milliseconds(*options.lease));
    if (config.lease_ms() <= 0) return Invalid("a session's lease must be at least 1 ms");
  }
  return config;
}

absl::Status DeviceFilters::Add(const std::string& text) {
  const absl::StatusOr<DeviceName> filter = DeviceName::Parse(text);
  if (filter.ok()) filters_.push_back(*filter);
  return WithContext("bad device filter", filter.status());
}

v1::Worker DeviceFilters::Select(const v1::Worker& worker) const {
  v1::Worker selected = worker;
  selected.clear_devices();
  for (const std::string& device : worker.devices()) {
    const absl::StatusOr<DeviceName> name = DeviceName::Parse(worker.name() + device);
    const auto matches = [&](const DeviceName& filter) { return filter.Matches(*name); };
    if (name.ok() && std::any_of(filters_.begin(), filters_.end(), matches)) {
      selected.add_devices(device);
    }
  }
  return selected;
}

}  // namespace tensorferry
