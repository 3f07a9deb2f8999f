// A session's name and settings, checked in the same way by callers and by the master.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "base/device_name.h"
#include "base/limits.h"
#include "proto/control.pb.h"
#include "tensorferry/options.h"

namespace tensorferry {

// `what` names the kind of thing in the error, such as "session".
absl::Status CheckName(const char* what, std::string_view name, size_t longest);
inline absl::Status CheckSessionName(std::string_view name) {
  return CheckName("session", name, kMaxSessionNameSize);
}
inline absl::Status CheckBarrierName(std::string_view name) {
  return CheckName("barrier", name, kMaxNameSize);
}

absl::StatusOr<v1::SessionConfig> MakeSessionConfig(const SessionOptions& options);
// Checks a configuration that came over the network.
absl::Status CheckSessionConfig(const v1::SessionConfig& config);

// Selects each device that any of its filters matches.
class DeviceFilters {
 public:
  template <typename Strings>
  static absl::StatusOr<DeviceFilters> Parse(const Strings& filters) {
    FERRY_RETURN_IF_ERROR(CheckCount("filters", std::size(filters), kMaxFilters));
    DeviceFilters result;
    for (const std::string& text : filters) {
      FERRY_RETURN_IF_ERROR(result.Add(text));
    }
    return result;
  }

  bool empty() const { return filters_.empty(); }
  // Returns `worker` with only the devices that match under `name`, or all without filters.
  v1::Worker Select(const v1::Worker& worker, const std::string& name) const;

 private:
  absl::Status Add(const std::string& text);

  std::vector<DeviceName> filters_;
};

}  // namespace tensorferry
