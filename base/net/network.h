// Addresses, sockets and network interfaces.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "base/system.h"

namespace tensorferry {

struct HostPort {
  // Takes "host:port", "host", ":port", "[::1]:port" and "::1", with or without a scheme such as
  // "tcp://".
  static absl::StatusOr<HostPort> Parse(std::string_view text, int default_port,
                                        const std::string& default_host = "127.0.0.1");
  std::string ToString() const;
  bool operator==(const HostPort&) const = default;

  std::string host;
  int port = 0;
};

// Replaces the host by its first numeric address, IPv4 before IPv6.
absl::StatusOr<HostPort> Resolve(const HostPort& address);
// All of its numeric addresses, of which there is at least one, in that order.
absl::StatusOr<std::vector<HostPort>> ResolveAll(const HostPort& address);
// Whether `host` resolves without a name service, and so at once.
bool IsNumeric(const std::string& host);

std::string HostName();
// The host name with its domain, if it has one.
std::string FullHostName();

// A listening socket that does not block.
absl::StatusOr<FileDescriptor> Listen(const HostPort& address);
// Likewise, but either wildcard takes both IPv4 and IPv6 where the host has both.
absl::StatusOr<FileDescriptor> ListenOnBothFamilies(const HostPort& address);
// SO_REUSEADDR: whether a port counts as free while it has connections in TIME_WAIT. UCX cannot
// listen on such a port.
enum class ReuseAddress : bool { kNo, kYes };
// A socket that has the port but does not listen.
absl::StatusOr<FileDescriptor> Bind(const HostPort& address, ReuseAddress reuse);
// Binds `address` for a moment, to learn whether a server could, or why not.
absl::Status CheckCanListen(const HostPort& address, ReuseAddress reuse = ReuseAddress::kYes);

// The two ends of a socket, in numbers. An IPv4 address is given as such even on an IPv6 socket.
// The host is empty if there is no such end, or it is neither IPv4 nor IPv6.
HostPort LocalAddress(int socket);
HostPort RemoteAddress(int socket);
inline int BoundPort(const FileDescriptor& socket) { return LocalAddress(socket.get()).port; }
// Tells a socket from whatever takes its descriptor later. 0 for anything but a socket.
uint64_t SocketInode(int fd);
// Ends a connection, and drops the bytes that are queued either way. Unlike close, this leaves the
// descriptor to a thread that may be using it.
void ResetConnection(int socket);
// A numeric host without "::ffff:" before IPv4, and without a "%scope".
std::string PlainHost(std::string_view host);

// These three take numeric addresses. BeginConnecting returns a non-blocking socket, which turns
// writable once it has connected or failed to. Without `from_host`, the routes choose its own end.
absl::StatusOr<FileDescriptor> BeginConnecting(const HostPort& address,
                                               const std::string& from_host = "");
bool IsLoopback(const std::string& address);
bool IsWildcard(const std::string& address);

struct NetworkInterface {
  std::string name;
  std::string address;
  int64_t megabits = 0;    // Per second; 0 if unknown.
  std::string label = {};  // The name, or an alias such as "eth0:1".
  std::string netmask = {};
};

// Whether the numeric `host` is in the subnet of the interface's address.
bool IsOnSubnet(const NetworkInterface& interface, const std::string& host);

// One entry for each address of each interface that is up.
std::vector<NetworkInterface> ListInterfaces();

// The interface and address from which this host reaches `host`. Sends nothing to it.
absl::StatusOr<NetworkInterface> RouteTo(const std::string& host);

// A sentence that names an interface among `all` that is faster than `used`; empty if there is
// none.
std::string RemarkOnInterface(const NetworkInterface& used,
                              const std::vector<NetworkInterface>& all);

}  // namespace tensorferry
