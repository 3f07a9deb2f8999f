#pragma once

#include <optional>
#include <string>

#include "base/device_name.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

// A `source` or `to` that stands for several workers, such as "rollout/*" or "/job:rollout".
class WorkerFilter {
 public:
  // Nothing if the text is meant to name one worker.
  static absl::StatusOr<std::optional<WorkerFilter>> Parse(const std::string& text) {
    FERRY_ASSIGN_OR_RETURN(DeviceName name, DeviceName::Parse(text));
    if (text.find('*') == std::string::npos && (!name.job || name.task)) return std::nullopt;
    if (name.type || name.index)
      return Invalid("the filter ", Quoted(text), " must choose workers, not devices");
    return WorkerFilter(std::move(name), text);
  }

  bool Matches(const WorkerName& worker) const {
    return name_.Matches(DeviceName::Of(worker, DeviceId()));
  }
  const std::string& text() const { return text_; }

 private:
  WorkerFilter(DeviceName name, std::string text)
      : name_(std::move(name)), text_(std::move(text)) {}

  DeviceName name_;
  std::string text_;
};

}  // namespace tensorferry
