#include "base/net/port_range.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

#include "base/net/child_sockets.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// An abstract socket's name is unique in its network namespace, and goes with its process.
absl::StatusOr<FileDescriptor> TryToLock(int port) {
  FileDescriptor lock(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_un name{};
  name.sun_family = AF_UNIX;
  absl::StrCat("tensorferry-port-", port).copy(&name.sun_path[1], sizeof(name.sun_path) - 1);
  if (lock.valid() && bind(lock.get(), reinterpret_cast<sockaddr*>(&name), sizeof(name)) == 0) {
    CloseInChildren(lock.get());
    return lock;
  }
  return ErrnoError(absl::StrCat("cannot claim the port ", port));
}

}  // namespace

absl::StatusOr<PortRange> PortRange::Parse(std::string_view text) {
  PortRange range;
  if (absl::StripAsciiWhitespace(Absl(text)).empty()) return range;
  const std::vector<absl::string_view> ends = absl::StrSplit(Absl(text), absl::ByAnyChar("-:"));
  if (ends.size() == 2 && absl::SimpleAtoi(ends[0], &range.first) &&
      absl::SimpleAtoi(ends[1], &range.last) && range.first > 0 && range.first <= range.last &&
      range.last <= 65535) {
    return range;
  }
  return Invalid(Quoted(text), " is not a range of ports from 1 to 65535, such as 7500-7599");
}

absl::StatusOr<FileDescriptor> ClaimPort(HostPort& address, const PortRange& range,
                                         ReuseAddress reuse) {
  if (range.any()) return FileDescriptor();
  // A named port must not be chosen for something else before it is bound.
  if (address.port != 0) return TryToLock(address.port).value_or(FileDescriptor());
  FERRY_RETURN_IF_ERROR(CheckCanListen(address));  // A wrong host is not the ports' fault.
  absl::Status refusal;
  for (int port = range.first; port <= range.last; ++port) {
    absl::StatusOr<FileDescriptor> lock = TryToLock(port);
    refusal = lock.ok() ? CheckCanListen({address.host, port}, reuse) : lock.status();
    if (!refusal.ok()) continue;
    address.port = port;
    return lock;
  }
  return Error(absl::StatusCode::kResourceExhausted, "no port of ", range.first, "-", range.last,
               " is free; give --ports a wider range (", refusal.message(), ")");
}

}  // namespace tensorferry
