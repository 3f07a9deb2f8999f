#include "dataplane/backends/ucx/sockets.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "base/net/child_sockets.h"
#include "base/net/network.h"

namespace tensorferry {

// Epoll descriptors nest, but the kernel allows no loop.
std::vector<int> WatchedSockets(int epoll) {
  std::vector<int> sockets;
  std::ifstream info("/proc/self/fdinfo/" + std::to_string(epoll));
  int fd = -1;
  for (std::string word; info >> word;) {
    struct stat status {};
    if (word != "tfd:" || !(info >> fd) || fstat(fd, &status) != 0) continue;
    if (S_ISSOCK(status.st_mode)) {
      sockets.push_back(fd);
    } else {
      std::ranges::copy(WatchedSockets(fd), std::back_inserter(sockets));
    }
  }
  return sockets;
}

void CloseWatchedInChildren(int epoll) {
  for (const int socket : WatchedSockets(epoll)) CloseInChildren(socket);
}

void CloseListenerInChildren(std::string_view address, const std::vector<int>& earlier_listeners) {
  for (const int listener : ListListeners()) {
    if (std::ranges::count(earlier_listeners, listener) > 0) continue;
    // Another thread may have begun to listen meanwhile, but only UCX's port is in its address.
    const int port = LocalAddress(listener).port;
    const std::string big_endian = {static_cast<char>(port >> 8), static_cast<char>(port)};
    if (port != 0 && address.find(big_endian) != std::string_view::npos) CloseInChildren(listener);
  }
}

}  // namespace tensorferry
