// The record that a finished operation leaves, from which both metrics and traces are made.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"

#include "base/clock.h"
#include "tensorferry/path.h"

namespace tensorferry {

// The kind of operation. The numbers must match those of v1::Activity.
enum class Activity : uint8_t {
  kCall,  // To a peer, without tensors.
  // The transfers.
  kSend,
  kReceive,
  kRead,
  kWrite,
  kServeRead,
  kServeWrite,

  kFetch,
  kStep,  // As its caller sees it.
  kPart,  // A worker's share of a step.
  kOp,
  kTask,
  kRpc,  // As the master serves it.
};

inline constexpr bool IsTransfer(Activity activity) {
  return activity >= Activity::kSend && activity <= Activity::kServeWrite;
}

// Whether the bytes of such a transfer leave this worker.
inline constexpr bool IsOutgoing(Activity activity) {
  return activity == Activity::kSend || activity == Activity::kWrite ||
         activity == Activity::kServeRead;
}

// One finished operation.
struct Event {
  Instant begin = {};
  Instant end = {};
  int64_t step = 0;
  uint64_t bytes = 0;
  Activity activity = Activity::kCall;
  Transport transport = Transport::kAuto;  // kAuto: there was no link.
  uint8_t code = 0;                        // An absl::StatusCode.

  static uint8_t CodeOf(const absl::Status& status) { return static_cast<uint8_t>(status.code()); }
};

inline std::string_view NameOf(Activity activity) {
  constexpr std::array kNames = {"call",       "send",        "receive", "read", "write",
                                 "serve_read", "serve_write", "fetch",   "step", "part",
                                 "op",         "task",        "rpc"};
  const auto number = static_cast<size_t>(activity);
  return number < kNames.size() ? kNames[number] : "other";  // A newer release may know more.
}

}  // namespace tensorferry
