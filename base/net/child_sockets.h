// Keeps our sockets out of child processes. A child that held one would keep its port taken and its
// connection open after this process had died.
#pragma once

#include <vector>

namespace tensorferry {

// Makes every later child close `socket`, and if it listens, the connections that it accepted. The
// caller may close it at any time, with no further call. Ignores other kinds of descriptor.
void CloseInChildren(int socket);

// This process's descriptors that are listening sockets.
std::vector<int> ListListeners();

}  // namespace tensorferry
