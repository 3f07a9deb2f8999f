// The two ends of a socket, in numbers. An IPv4 address is given as such even on an IPv6 socket.
#pragma once

#include <string_view>

#include "base/net/network.h"

namespace tensorferry {

// The host is empty if there is no such end, or it is neither IPv4 nor IPv6.
HostPort LocalAddress(int socket);
HostPort PeerAddress(int socket);

// A numeric host as those two give it: without "::ffff:" before IPv4, and without a "%scope".
std::string PlainHost(std::string_view host);

}  // namespace tensorferry
