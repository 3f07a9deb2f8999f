#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>

namespace tensorferry {

// A socket that UCX owns.
//
// Closing an endpoint leaves its socket open, and sends the peer a notice instead. That notice can
// block on a frozen peer or land inside a half-sent chunk, and if the peer's own notice comes while
// a send is unfinished, UCX uses freed memory. With the socket shut down first, UCX just drops it.
// The connection keeps this handle, under the engine lock.
class UcxTcpSocket {
 public:
  // Calls `send`, and finds the one socket under the epoll descriptor that was written meanwhile.
  // UCX has no call that tells.
  static std::optional<UcxTcpSocket> WrittenBy(int epoll, const std::function<void()>& send);

  // Does nothing if UCX has closed it.
  void StopSending() const;

 private:
  UcxTcpSocket(int fd, ino_t inode) : fd_(fd), inode_(inode) {}

  int fd_;
  ino_t inode_;
};

}  // namespace tensorferry
