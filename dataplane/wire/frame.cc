#include "dataplane/wire/frame.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

FrameWriter& FrameWriter::PutStatus(const absl::Status& status) {
  constexpr size_t kMaxMessageSize = 4096;
  return Put(WireCode(status)).PutText(Std(status.message()).substr(0, kMaxMessageSize));
}

absl::Status FrameReader::GetStatus() {
  const auto code = Get<uint8_t>();
  return RemoteError(code, GetText());
}

}  // namespace tensorferry
