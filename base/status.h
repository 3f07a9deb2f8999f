// Helpers for building and passing on errors.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

#define FERRY_RETURN_IF_ERROR(expression)                                          \
  do {                                                                             \
    if (absl::Status ferry_status = (expression); !ferry_status.ok()) [[unlikely]] \
      return ferry_status;                                                         \
  } while (false)

#define FERRY_JOIN_(a, b) a##b
#define FERRY_JOIN(a, b) FERRY_JOIN_(a, b)
#define FERRY_ASSIGN_OR_RETURN(target, expression)        \
  auto FERRY_JOIN(ferry_result, __LINE__) = (expression); \
  if (!FERRY_JOIN(ferry_result, __LINE__).ok())           \
    return FERRY_JOIN(ferry_result, __LINE__).status();   \
  target = *std::move(FERRY_JOIN(ferry_result, __LINE__))

namespace tensorferry {

template <typename... Parts>
absl::Status Error(absl::StatusCode code, const Parts&... parts) {
  return {code, absl::StrCat(parts...)};
}

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return Error(absl::StatusCode::kInvalidArgument, parts...);
}

// The same code and payloads with another message.
absl::Status WithMessage(const absl::Status& status, std::string_view message);

// "context: message", with the same code and payloads. OK stays OK.
absl::Status WithContext(std::string_view context, const absl::Status& status);

// "what: <errno's text>".
absl::Status ErrnoError(std::string_view what);

// The byte that stands for an error between processes: its code, and whether it is secondary.
uint8_t WireCode(const absl::Status& status);
// The error that another process sent, from a status code or a WireCode. Never OK.
absl::Status RemoteError(int code, std::string_view message);

// Marks an error that another one caused, as when a step is aborted because one of its ops failed.
// The mark travels with the error, so whoever collects errors can report the first cause instead.
absl::Status AsSecondary(absl::Status status);
bool IsSecondary(const absl::Status& status);

// Appends advice for the caller. A layer at which the advice is wrong takes it off again.
absl::Status WithHint(const absl::Status& status, std::string_view hint);
absl::Status WithoutHint(const absl::Status& status);

// What a wait returns when it runs out before its transfer has ended. See IsStillPending.
absl::Status StillPendingError(std::string_view message);
absl::Status WithoutStillPending(absl::Status status);

// For a call that could not begin. It marks an error that lies in the arguments, which Python then
// raises at the call rather than from the future.
absl::Status AsRefusedCall(absl::Status status);
bool IsWrongArgument(const absl::Status& status);

absl::Status EndOfStreamError(std::string_view source);

absl::Status AsMayHaveArrived(absl::Status status);
// A failed send's status, saying in words and to MayHaveArrived what became of the message.
absl::Status WithDelivery(const absl::Status& status, bool may_have_arrived);

}  // namespace tensorferry
