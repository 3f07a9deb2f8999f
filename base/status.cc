#include "base/status.h"

#include <cerrno>
#include <string>

#include "absl/strings/cord.h"

#include "base/text.h"
#include "tensorferry/errors.h"

namespace tensorferry {
namespace {

constexpr char kEndOfStream[] = "tensorferry/end_of_stream";
constexpr char kWrongArgument[] = "tensorferry/wrong_argument";
constexpr char kMayHaveArrived[] = "tensorferry/may_have_arrived";

}  // namespace

absl::Status WithContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status result = Error(status.code(), Absl(context), ": ", status.message());
  status.ForEachPayload(
      [&](absl::string_view type, const absl::Cord& value) { result.SetPayload(type, value); });
  return result;
}

absl::Status ErrnoError(std::string_view what) { return absl::ErrnoToStatus(errno, Absl(what)); }

absl::Status RemoteError(int code, std::string_view message) {
  const bool known = code > 0 && code <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  return {known ? static_cast<absl::StatusCode>(code) : absl::StatusCode::kUnknown, Absl(message)};
}

absl::Status AsRefusedCall(absl::Status status) {
  if (absl::IsInvalidArgument(status) || absl::IsNotFound(status)) {
    status.SetPayload(kWrongArgument, absl::Cord());
  }
  return status;
}

bool IsWrongArgument(const absl::Status& status) {
  return status.GetPayload(kWrongArgument).has_value();
}

absl::Status EndOfStreamError(std::string_view source) {
  absl::Status status = Error(absl::StatusCode::kOutOfRange, Absl(source), " ended the stream");
  status.SetPayload(kEndOfStream, absl::Cord(Absl(source)));
  return status;
}

absl::Status WithDelivery(const absl::Status& status, bool may_have_arrived) {
  absl::Status result = Error(
      status.code(), status.message(),
      may_have_arrived ? " (the message may have arrived)" : " (the message was not delivered)");
  if (may_have_arrived) result.SetPayload(kMayHaveArrived, absl::Cord());
  return result;
}

bool IsEndOfStream(const absl::Status& status) {
  return status.GetPayload(kEndOfStream).has_value();
}

std::string EndOfStreamSource(const absl::Status& status) {
  return std::string(status.GetPayload(kEndOfStream).value_or(absl::Cord()));
}

bool MayHaveArrived(const absl::Status& status) {
  return status.ok() || status.GetPayload(kMayHaveArrived).has_value();
}

}  // namespace tensorferry
