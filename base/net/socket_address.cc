#include "base/net/socket_address.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <array>

namespace tensorferry {
namespace {

HostPort AddressOf(int socket, decltype(&getsockname) ask) {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } address{};
  socklen_t size = sizeof(address);
  std::array<char, INET6_ADDRSTRLEN> host{};
  if (ask(socket, &address.any, &size) != 0) return {};
  if (address.any.sa_family == AF_INET) {
    inet_ntop(AF_INET, &address.v4.sin_addr, host.data(), host.size());
    return {host.data(), ntohs(address.v4.sin_port)};
  }
  if (address.any.sa_family != AF_INET6) return {};
  inet_ntop(AF_INET6, &address.v6.sin6_addr, host.data(), host.size());
  return {PlainHost(host.data()), ntohs(address.v6.sin6_port)};
}

}  // namespace

HostPort LocalAddress(int socket) { return AddressOf(socket, getsockname); }

HostPort PeerAddress(int socket) { return AddressOf(socket, getpeername); }

std::string PlainHost(std::string_view host) {
  constexpr std::string_view kMapped = "::ffff:";
  if (host.starts_with(kMapped) && host.find('.') != std::string_view::npos) {
    host.remove_prefix(kMapped.size());
  }
  return std::string(host.substr(0, host.find('%')));
}

}  // namespace tensorferry
