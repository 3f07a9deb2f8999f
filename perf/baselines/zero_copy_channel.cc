#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "perf/baselines/channel.h"

namespace tensorferry::baselines {
namespace {

class ZeroCopyChannel : public Channel {
 public:
  explicit ZeroCopyChannel(int socket) : Channel(socket) {
    const int on = 1;
    CheckedCall(setsockopt(socket, SOL_SOCKET, SO_ZEROCOPY, &on, sizeof(on)),
                "cannot use MSG_ZEROCOPY");
  }

  void Send(std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const ssize_t count =
          send(socket_, bytes.data(), std::min(bytes.size(), kPiece), MSG_ZEROCOPY);
      if (count < 0 && errno == ENOBUFS) {
        AwaitCompletion();
      } else {
        bytes = bytes.subspan(CheckedCall(count, "cannot send"));
      }
      DropCompletions();
    }
  }

 private:
  // A call's whole length counts against the limit on locked memory.
  static constexpr size_t kPiece = 1 << 20;

  void AwaitCompletion() const {
    pollfd errors{socket_, 0, 0};
    if (poll(&errors, 1, 10'000) != 1)
      throw std::runtime_error("MSG_ZEROCOPY needs more locked memory; raise `ulimit -l`");
  }

  // The receiver's answer says when the buffer is free, so these only take up room.
  void DropCompletions() const {
    for (msghdr message{}; recvmsg(socket_, &message, MSG_ERRQUEUE) >= 0;) {
    }
  }
};

}  // namespace

std::unique_ptr<Channel> MakeZeroCopyChannel(int socket) {
  return std::make_unique<ZeroCopyChannel>(socket);
}

}  // namespace tensorferry::baselines
