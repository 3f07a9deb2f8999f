#include "control/master/port_probes.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "base/net/child_sockets.h"
#include "base/net/network.h"

namespace tensorferry {
namespace {

using Port = WorkerRegistry::Port;
constexpr Nanos kProbeTimeout = std::chrono::milliseconds(400);
constexpr size_t kMaxOpen = 128;

// Returns nothing while the socket is still connecting.
std::optional<Port> OutcomeOf(int socket) {
  pollfd connecting{socket, POLLOUT, 0};
  if (poll(&connecting, 1, 0) != 1) return std::nullopt;
  int error = 0;
  socklen_t size = sizeof(error);
  if (getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size) != 0) return Port::kUnknown;
  if (error == ECONNREFUSED) return Port::kRefuses;
  return error == 0 ? Port::kListens : Port::kUnknown;
}

}  // namespace

void PortProbes::Tick(Instant now) {
  if (probes_.size() < kMaxOpen) {
    for (const v1::Worker* worker : registry_.TakeDueProbes(now)) {
      // A host's name is not looked up: that could block.
      absl::StatusOr<FileDescriptor> socket =
          BeginConnecting(HostPort::Parse(worker->address(), 0).value_or(HostPort()));
      if (!socket.ok()) continue;
      CloseInChildren(socket->get());
      probes_.push_back({worker->incarnation(), *std::move(socket), now + kProbeTimeout});
    }
  }
  probes_.remove_if([&](const Probe& probe) {
    const std::optional<Port> outcome = OutcomeOf(probe.socket.get());
    if (outcome) registry_.OnProbed(probe.incarnation, *outcome);
    return outcome || now >= probe.deadline;
  });
}

}  // namespace tensorferry
