// Delays packets where the kernel has no netem. A TCP proxy would hide the window from both ends.

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <array>
#include <cerrno>
#include <deque>

#include "perf/baselines/baselines.h"
#include "perf/baselines/sockets.h"

namespace tensorferry::baselines {
namespace {

// With these offloads, up to 64 KiB of a flow pass as one packet, and nobody sums them.
FileDescriptor OpenTun(const std::string& name) {
  FileDescriptor device(CheckedCall(open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC),
                                    "cannot open /dev/net/tun"));
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
  CheckedCall(ioctl(device.get(), TUNSETIFF, &request), "cannot make a TUN device");
  CheckedCall(ioctl(device.get(), TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6),
              "cannot set a TUN device's offloads");
  return device;
}

// The packets on their way in one direction.
class DelayLine {
 public:
  DelayLine(int from, int to, Nanos delay) : from_(from), to_(to), delay_(delay) {}

  // While it is full, packets wait in the device's queue.
  pollfd wanted() const { return {packets_.size() < kMostPackets ? from_ : -1, POLLIN, 0}; }
  Instant next_due() const { return packets_.empty() ? kNever : packets_.front().due; }

  void Take() {
    for (int i = 0; i < kBatch && packets_.size() < kMostPackets; ++i) {
      if (spare_.empty()) spare_.push_back(std::make_unique_for_overwrite<Buffer>());
      const ssize_t size = read(from_, spare_.back()->data(), sizeof(Buffer));
      if (size < 0 && errno == EAGAIN) return;
      CheckedCall(size, "cannot read a packet");
      packets_.push_back({std::move(spare_.back()), size, Now() + delay_});
      spare_.pop_back();
    }
  }

  void Deliver() {
    for (int i = 0; i < kBatch && next_due() <= Now(); ++i) {
      Packet& packet = packets_.front();
      const ssize_t written = write(to_, packet.buffer->data(), packet.size);
      if (written < 0 && errno != EIO)  // A device that is down drops it.
        CheckedCall(written, "cannot write a packet");
      spare_.push_back(std::move(packet.buffer));
      packets_.pop_front();
    }
  }

 private:
  using Buffer = std::array<std::byte, (64 << 10) + 64>;  // With the offloads' header.
  struct Packet {
    std::unique_ptr<Buffer> buffer;
    ssize_t size;
    Instant due;
  };
  static constexpr size_t kMostPackets = 8192;
  static constexpr int kBatch = 32;  // So that neither direction holds up the other.

  const int from_;
  const int to_;
  const Nanos delay_;
  std::deque<Packet> packets_;
  std::vector<std::unique_ptr<Buffer>> spare_;
};

}  // namespace

void RelayPackets(const std::string& first, const std::string& second, int delay_us) {
  const FileDescriptor one = OpenTun(first);
  const FileDescriptor other = OpenTun(second);
  const std::chrono::microseconds delay(delay_us);
  DelayLine there(one.get(), other.get(), delay);
  DelayLine back(other.get(), one.get(), delay);
  std::puts("ready");
  std::fflush(stdout);
  for (bool ended = false; !ended;) {
    std::array<pollfd, 3> inputs = {there.wanted(), back.wanted(), {STDIN_FILENO, POLLIN, 0}};
    const Nanos left = std::min(there.next_due(), back.next_due()) - Now();
    const timespec timeout = absl::ToTimespec(absl::FromChrono(std::max(left, Nanos(0))));
    CheckedCall(ppoll(inputs.data(), inputs.size(), &timeout, nullptr), "cannot wait for packets");
    if (inputs[0].revents != 0) there.Take();
    if (inputs[1].revents != 0) back.Take();
    there.Deliver();
    back.Deliver();
    ended = inputs[2].revents != 0;
  }
}

}  // namespace tensorferry::baselines
