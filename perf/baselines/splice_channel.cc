#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>

#include "perf/baselines/channel.h"

namespace tensorferry::baselines {
namespace {

class SpliceChannel : public Channel {
 public:
  explicit SpliceChannel(int socket) : Channel(socket) {
    std::array<int, 2> ends{};
    CheckedCall(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe");
    outlet_ = FileDescriptor(ends[0]);
    inlet_ = FileDescriptor(ends[1]);
    CheckedCall(fcntl(inlet_.get(), F_SETPIPE_SZ, kPipeSize), "cannot enlarge a pipe");
  }

  void Send(std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const iovec rest{const_cast<std::byte*>(bytes.data()), bytes.size()};
      ssize_t piped = CheckedCall(vmsplice(inlet_.get(), &rest, 1, 0), "cannot vmsplice");
      bytes = bytes.subspan(piped);
      const unsigned flags = bytes.empty() ? 0 : SPLICE_F_MORE;
      while (piped > 0) {
        piped -= CheckedCall(splice(outlet_.get(), nullptr, socket_, nullptr, piped, flags),
                             "cannot splice");
      }
    }
  }

 private:
  static constexpr int kPipeSize = 1 << 20;  // The most that needs no privilege, by default.

  FileDescriptor inlet_;
  FileDescriptor outlet_;
};

}  // namespace

std::unique_ptr<Channel> MakeSpliceChannel(int socket) {
  return std::make_unique<SpliceChannel>(socket);
}

}  // namespace tensorferry::baselines
