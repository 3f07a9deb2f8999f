// Names of workers and devices, such as /job:trainer/replica:0/task:3/device:GPU:0.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "tensorferry/tensor.h"

namespace tensorferry {

// A complete name of one worker.
struct WorkerName {
  // Refuses a name that has a device. The replica defaults to 0.
  static absl::StatusOr<WorkerName> Parse(std::string_view text);
  std::string ToString() const;

  // NOLINTNEXTLINE(modernize-use-nullptr): the 0 that it means is the compiler's own.
  friend auto operator<=>(const WorkerName&, const WorkerName&) = default;

  std::string job;
  int replica = 0;
  int task = 0;
};

// A name of which any field may be unset, as in a filter.
struct DeviceName {
  static absl::StatusOr<DeviceName> Parse(std::string_view text);
  static DeviceName Of(const WorkerName& worker, DeviceId device);
  std::string ToString() const;

  // Whether the names agree in every field that both set.
  bool Matches(const DeviceName& other) const;

  // An error unless job and task are set.
  absl::StatusOr<WorkerName> worker() const;
  // Nothing if no type is set. The index defaults to 0.
  absl::StatusOr<std::optional<DeviceId>> device() const;

  friend bool operator==(const DeviceName&, const DeviceName&) = default;

  std::optional<std::string> job;
  std::optional<int> replica;
  std::optional<int> task;
  std::optional<std::string> type;  // In upper case.
  std::optional<int> index;
};

// "/device:GPU:0".
std::string ToString(DeviceId device);

// Parses a list of such names. Devices of kinds that this release does not know are left out.
template <typename Strings>
std::vector<DeviceId> ParseDeviceIds(const Strings& names) {
  std::vector<DeviceId> ids;
  for (const std::string& text : names) {
    const auto id = DeviceName::Parse(text).value_or(DeviceName()).device().value_or(std::nullopt);
    if (id) ids.push_back(*id);
  }
  return ids;
}

absl::Status CheckJobName(std::string_view job);

}  // namespace tensorferry
