// A session's name and settings, checked in the same way by callers and by the master.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "base/device_name.h"
#include "proto/control.pb.h"
#include "tensorferry/options.h"

namespace tensorferry {

absl::Status CheckSessionName(std::string_view name);

absl::StatusOr<v1::SessionConfig> MakeSessionConfig(const SessionOptions& options);

// Selects each device that any of its filters matches.
class DeviceFilters {
 public:
  template <typename Strings>
  static absl::StatusOr<DeviceFilters> Parse(const Strings& filters) {
    DeviceFilters result;
    for (const std::string& text : filters) {
      if (absl::Status status = result.Add(text); !status.ok()) return status;
    }
    return result;
  }

  bool empty() const { return filters_.empty(); }
  // `worker` with only its selected devices.
  v1::Worker Select(const v1::Worker& worker) const;

 private:
  absl::Status Add(const std::string& text);

  std::vector<DeviceName> filters_;
};

}  // namespace tensorferry
