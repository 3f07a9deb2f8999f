// An error about a header may repeat its names and numbers, which helps a user whose own command
// opened the file. A worker opens files for other programs, and tells them only the cause.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"

#include "base/text.h"

namespace tensorferry {

inline constexpr char kCausePayload[] = "tensorferry/file-cause";

// Marks `detailed` as repeating some of the file. `cause` must not.
inline absl::Status Revealing(std::string_view cause, absl::Status detailed) {
  detailed.SetPayload(kCausePayload, absl::Cord(Absl(cause)));
  return detailed;
}

inline absl::Status WithoutContents(const absl::Status& status) {
  const auto cause = status.GetPayload(kCausePayload);
  return cause ? absl::Status(status.code(), std::string(*cause)) : status;
}

}  // namespace tensorferry
