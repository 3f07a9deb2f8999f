// Options that several classes share.
#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace tensorferry {

inline constexpr int kDefaultMasterPort = 7420;
inline constexpr absl::Duration kDefaultTimeout = absl::Seconds(600);

// Bounds a blocking call.
struct CallOptions {
  // Unset: the worker's or client's own. absl::InfiniteDuration(): never.
  std::optional<absl::Duration> timeout = {};
  std::stop_token cancel = {};
};

// Fixed by whoever creates the session.
struct SessionOptions {
  // Device filters, such as "/job:trainer" or "/gpu:*". Each registered worker with a matching
  // device becomes a member, with the devices that match.
  std::vector<std::string> filters = {};
  // Whether each member keeps this session's resources apart, and drops them with the session.
  bool isolated = true;
  // Whether one member's death ends the session for all.
  bool fail_fast = false;
  // The session is collected once nobody has held it for this long. Unset: the master's default.
  std::optional<absl::Duration> lease = {};
};

}  // namespace tensorferry
