// Keeps our sockets out of child processes. A child that held one would keep its port taken and its
// connection open after this process had died.
#pragma once

#include <vector>

namespace tensorferry {

// From now on, no child keeps `socket`, nor the connections that it accepts if it listens. It may
// be closed without notice. Does nothing for other kinds of descriptor.
void CloseInChildren(int socket);

// This process's descriptors that are listening sockets.
std::vector<int> ListListeners();

}  // namespace tensorferry
