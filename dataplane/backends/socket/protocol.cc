#include "dataplane/backends/socket/protocol.h"

#include <cstring>

#include "absl/strings/escaping.h"

#include "base/text.h"

namespace tensorferry {

std::optional<SocketHello> SocketHello::Parse(std::string_view text) {
  std::string bytes;
  SocketHello hello;
  if (!absl::Base64Unescape(Absl(text), &bytes) || bytes.size() != sizeof(hello))
    return std::nullopt;
  std::memcpy(&hello, bytes.data(), sizeof(hello));
  if (hello.purpose > Purpose::kAnswererSends || hello.routes > kMaxRoutes ||
      hello.route >= hello.routes || hello.slot >= kStreamSlots) {
    return std::nullopt;
  }
  return hello;
}

std::string SocketHello::ToText() const {
  return absl::Base64Escape({reinterpret_cast<const char*>(this), sizeof(*this)});
}

}  // namespace tensorferry
