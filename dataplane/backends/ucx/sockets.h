// Finds the sockets that UCX opens, which it has no call to list.
#pragma once

#include <string_view>
#include <vector>

namespace tensorferry {

// The sockets under a UCP worker's epoll descriptor: its connections, and shared memory's wake-up
// socket.
std::vector<int> WatchedSockets(int epoll);

// Keeps those sockets out of child processes.
void CloseWatchedInChildren(int epoll);
// Likewise the TCP listener of the UCP worker with that address, and what it accepts.
// `earlier_listeners` is ListListeners() from before the worker was made.
void CloseListenerInChildren(std::string_view address, const std::vector<int>& earlier_listeners);

}  // namespace tensorferry
