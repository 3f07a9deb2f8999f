// How a server limits the connections of callers that have shown no credentials yet.
#pragma once

#include <cstddef>

#include "base/clock.h"

namespace tensorferry {

// How many one server keeps. It leaves most of the process's descriptors to others.
size_t MaxUnadmittedConnections();

// When the time of a connection that was just accepted began. For a caller that has sent nothing,
// the wait in the listener's queue counts too, so a long queue of idle connections is cleared in
// one grace period.
Instant GraceBegan(int socket);

}  // namespace tensorferry
