#include "dataplane/backends/ucx/tcp_socket.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <map>

#include "dataplane/backends/ucx/sockets.h"

namespace tensorferry {
namespace {

std::optional<uint64_t> BytesWritten(int fd) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return std::nullopt;
  return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
}

ino_t InodeOf(int fd) {
  struct stat info {};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

}  // namespace

std::optional<UcxTcpSocket> UcxTcpSocket::WrittenBy(int epoll, const std::function<void()>& send) {
  std::map<int, uint64_t> sockets;
  for (const int fd : WatchedSockets(epoll)) {
    if (const std::optional<uint64_t> bytes = BytesWritten(fd)) sockets[fd] = *bytes;
  }
  send();
  std::erase_if(sockets, [](const auto& socket) {
    return BytesWritten(socket.first).value_or(0) <= socket.second;
  });
  if (sockets.size() != 1) return std::nullopt;
  return UcxTcpSocket(sockets.begin()->first, InodeOf(sockets.begin()->first));
}

void UcxTcpSocket::StopSending() const {
  if (inode_ != 0 && InodeOf(fd_) == inode_) shutdown(fd_, SHUT_WR);
}

}  // namespace tensorferry
