#include "base/net/admission.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>

namespace tensorferry {

size_t MaxUnadmittedConnections() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 16, 4, 4096);
}

Instant GraceBegan(int socket) {
  int unread = 0;
  tcp_info info{};
  socklen_t size = sizeof(info);
  const bool silent = ioctl(socket, FIONREAD, &unread) == 0 && unread == 0 &&
                      getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0;
  return Now() - std::chrono::milliseconds(silent ? info.tcpi_last_data_recv : 0);
}

}  // namespace tensorferry
