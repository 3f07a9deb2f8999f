// What a failed transfer's status says beyond its code and message. See docs/cpp.md for the codes.
#pragma once

#include <string>

#include "absl/status/status.h"

#include "tensorferry/export.h"

namespace tensorferry {

// Whether a receive ended because its source called Session::End.
TENSORFERRY_API bool IsEndOfStream(const absl::Status& status);
// The worker that ended the stream; empty for any other status.
TENSORFERRY_API std::string EndOfStreamSource(const absl::Status& status);

// For the status of Future::Wait(timeout): whether only that wait ran out, so that the transfer
// goes on and its buffers are still in use. After any other status the future is done.
TENSORFERRY_API bool IsStillPending(const absl::Status& status);

// For a send's status: false if the message is surely undelivered, so that sending it again cannot
// deliver it twice.
TENSORFERRY_API bool MayHaveArrived(const absl::Status& status);

}  // namespace tensorferry
