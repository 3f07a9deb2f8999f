#include "dataplane/backends/socket/splicer.h"

#include <fcntl.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

namespace tensorferry {
namespace {

// A user's pipes may hold 64 MiB in all, and the smaller sizes still beat a copy.
constexpr int kPipeSize = 512 << 10;

// splice has no MSG_NOSIGNAL, and the thread may be a user's.
ssize_t SpliceWithoutSignal(int pipe, int socket, size_t size) {
  sigset_t broken_pipe;
  sigset_t before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  const ssize_t sent = splice(pipe, nullptr, socket, nullptr, size, SPLICE_F_NONBLOCK);
  const int error = errno;
  if (const timespec at_once{}; sent != static_cast<ssize_t>(size))
    sigtimedwait(&broken_pipe, nullptr, &at_once);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = error;
  return sent;
}

}  // namespace

std::shared_ptr<Splicer> Splicer::Create() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return nullptr;
  auto splicer = std::make_shared<Splicer>();
  splicer->read_end_ = FileDescriptor(ends[0]);
  splicer->write_end_ = FileDescriptor(ends[1]);
  splicer->null_ = FileDescriptor(open("/dev/null", O_WRONLY | O_CLOEXEC));
  if (!splicer->null_.valid() || fcntl(ends[1], F_SETPIPE_SZ, kPipeSize) < 0) return nullptr;
  return splicer;
}

bool Splicer::HelpsOn(const std::string& interface, int any_socket) {
  ethtool_value gathers{ETHTOOL_GSG, 0};
  ifreq request{};
  interface.copy(request.ifr_name, sizeof(request.ifr_name) - 1);
  request.ifr_data = reinterpret_cast<char*>(&gathers);
  return ioctl(any_socket, SIOCETHTOOL, &request) != 0 || gathers.data != 0;
}

ssize_t Splicer::Send(int socket, std::span<const iovec> runs) {
  const ssize_t lent = write_end_.valid()
                           ? vmsplice(write_end_.get(), runs.data(), runs.size(), SPLICE_F_NONBLOCK)
                           : -1;
  if (lent <= 0) {
    errno = EFAULT;
    return -1;
  }
  const ssize_t sent = SpliceWithoutSignal(read_end_.get(), socket, lent);
  // A sandbox may have only one of the two calls.
  const bool unsupported = sent < 0 && (errno == EINVAL || errno == ENOSYS || errno == EPERM);
  const int error = unsupported ? EFAULT : errno;
  const ssize_t left = lent - std::max<ssize_t>(sent, 0);
  // What stayed in the pipe would be sent as part of the next call's bytes.
  if (left > 0 && splice(read_end_.get(), nullptr, null_.get(), nullptr, left, 0) != left)
    *this = {};
  if (unsupported) *this = {};
  errno = error;
  return sent;
}

}  // namespace tensorferry
