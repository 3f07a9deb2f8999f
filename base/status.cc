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
constexpr char kSecondary[] = "tensorferry/secondary";
constexpr char kHint[] = "tensorferry/hint";
constexpr char kStillPending[] = "tensorferry/still_pending";
constexpr int kSecondaryBit = 0x80;

absl::Status WithMark(absl::Status status, const char* mark, absl::string_view value = {}) {
  status.SetPayload(mark, absl::Cord(value));
  return status;
}

bool HasMark(const absl::Status& status, const char* mark) {
  return status.GetPayload(mark).has_value();
}

}  // namespace

absl::Status WithMessage(const absl::Status& status, std::string_view message) {
  absl::Status result(status.code(), Absl(message));
  status.ForEachPayload(
      [&](absl::string_view type, const absl::Cord& value) { result.SetPayload(type, value); });
  return result;
}

absl::Status WithContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return WithMessage(status, absl::StrCat(Absl(context), ": ", status.message()));
}

absl::Status ErrnoError(std::string_view what) { return absl::ErrnoToStatus(errno, Absl(what)); }

uint8_t WireCode(const absl::Status& status) {
  return static_cast<uint8_t>(status.raw_code() | (IsSecondary(status) ? kSecondaryBit : 0));
}

absl::Status RemoteError(int code, std::string_view message) {
  const int plain = code & ~kSecondaryBit;
  const bool known = plain > 0 && plain <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  if (!known) return absl::UnknownError(Absl(message));
  absl::Status status(static_cast<absl::StatusCode>(plain), Absl(message));
  return plain == code ? status : AsSecondary(std::move(status));
}

absl::Status AsSecondary(absl::Status status) { return WithMark(std::move(status), kSecondary); }

bool IsSecondary(const absl::Status& status) { return HasMark(status, kSecondary); }

absl::Status WithHint(const absl::Status& status, std::string_view hint) {
  const std::string suffix = absl::StrCat("; ", Absl(hint));
  return WithMark(WithMessage(status, absl::StrCat(status.message(), suffix)), kHint, suffix);
}

absl::Status WithoutHint(const absl::Status& status) {
  const auto suffix = status.GetPayload(kHint);
  if (!suffix) return status;
  const std::string_view message = Std(status.message());
  absl::Status result = WithMessage(status, message.substr(0, message.rfind(std::string(*suffix))));
  result.ErasePayload(kHint);
  return result;
}

absl::Status StillPendingError(std::string_view message) {
  return WithMark(absl::DeadlineExceededError(Absl(message)), kStillPending);
}

absl::Status WithoutStillPending(absl::Status status) {
  status.ErasePayload(kStillPending);
  return status;
}

bool IsStillPending(const absl::Status& status) { return HasMark(status, kStillPending); }

absl::Status AsRefusedCall(absl::Status status) {
  if (!absl::IsInvalidArgument(status) && !absl::IsNotFound(status)) return status;
  return WithMark(std::move(status), kWrongArgument);
}

bool IsWrongArgument(const absl::Status& status) { return HasMark(status, kWrongArgument); }

absl::Status EndOfStreamError(std::string_view source) {
  return WithMark(Error(absl::StatusCode::kOutOfRange, Absl(source), " ended the stream"),
                  kEndOfStream, Absl(source));
}

absl::Status AsMayHaveArrived(absl::Status status) {
  return WithMark(std::move(status), kMayHaveArrived);
}

absl::Status WithDelivery(const absl::Status& status, bool may_have_arrived) {
  const char* fate =
      may_have_arrived ? " (the message may have arrived)" : " (the message was not delivered)";
  absl::Status result = Error(status.code(), status.message(), fate);
  if (IsSecondary(status)) result = AsSecondary(std::move(result));
  return may_have_arrived ? AsMayHaveArrived(std::move(result)) : result;
}

bool IsEndOfStream(const absl::Status& status) { return HasMark(status, kEndOfStream); }

std::string EndOfStreamSource(const absl::Status& status) {
  return std::string(status.GetPayload(kEndOfStream).value_or(absl::Cord()));
}

bool MayHaveArrived(const absl::Status& status) {
  return status.ok() || HasMark(status, kMayHaveArrived);
}

}  // namespace tensorferry
