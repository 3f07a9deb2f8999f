#include "dataplane/frame.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

FrameWriter& FrameWriter::PutText(std::string_view text) {
  Put(static_cast<uint32_t>(text.size()));
  out_.Append(std::as_bytes(std::span(text)));
  return *this;
}

FrameWriter& FrameWriter::PutStatus(const absl::Status& status) {
  constexpr size_t kLongestMessage = 4096;
  return Put(static_cast<uint8_t>(status.code()))
      .PutText(Std(status.message()).substr(0, kLongestMessage));
}

std::string_view FrameReader::GetText() {
  const Bytes text = Take(Get<uint32_t>());
  return {reinterpret_cast<const char*>(text.data()), text.size()};
}

absl::Status FrameReader::GetStatus() {
  const auto code = Get<uint8_t>();
  return RemoteError(code, GetText());
}

}  // namespace tensorferry
