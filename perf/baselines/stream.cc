// As `tensorferry bench` does with one large message in flight: the first has every byte checked,
// the others their stamps, and each is acknowledged before its buffer is written again.

#include <array>
#include <ctime>

#include "perf/baselines/baselines.h"
#include "perf/baselines/channel.h"
#include "perf/common/stamped_buffer.h"

namespace tensorferry::baselines {
namespace {

constexpr char kLoopback[] = "127.0.0.1";
constexpr double kWarmUpSeconds = 0.1;
constexpr double kTimedSeconds = 1;

std::unique_ptr<Channel> MakeChannel(const std::string& method, int socket, bool sends) {
  if (method == "tls") return MakeTlsChannel(socket, /*is_server=*/sends);
  if (method == "send" || !sends) return std::make_unique<Channel>(socket);
  if (method == "zerocopy") return MakeZeroCopyChannel(socket);
  if (method == "splice") return MakeSpliceChannel(socket);
  throw std::runtime_error(method + " is none of send, zerocopy, splice and tls");
}

Coverage CoverageOf(uint64_t number) {
  return number == 0 ? Coverage::kEveryByte : Coverage::kStamps;
}

std::span<std::byte> BytesOf(const StampedBuffer& buffer) {
  return {static_cast<std::byte*>(buffer.view().data), buffer.view().byte_size()};
}

double CpuSecondsOf(const ChildProcess& child) {
  clockid_t clock{};
  timespec used{};
  if (clock_getcpuclockid(child.pid(), &clock) != 0 || clock_gettime(clock, &used) != 0)
    throw std::runtime_error("cannot read the receiver's CPU time");
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) * 1e-9;
}

}  // namespace

ResultRow MeasureStream(const std::string& method, int size) {
  if (size < 1) throw std::runtime_error("the size must be positive");
  StampedBuffer buffer = Checked(StampedBuffer::Allocate(size));
  const FileDescriptor listener = Listen(kLoopback, 0);
  const auto receiver = StartChild("serve-stream", method, size, PortOf(listener));
  const FileDescriptor connection = Accept(listener);
  std::unique_ptr<Channel> channel = MakeChannel(method, connection.get(), /*sends=*/true);

  uint64_t number = 0;
  const auto send_for = [&](double seconds) {
    const uint64_t first = number;
    for (const Instant start = Now(); number == first || SecondsSince(start) < seconds; ++number) {
      buffer.Write(number, CoverageOf(number));
      channel->Send(BytesOf(buffer));
      std::array<std::byte, 1> answer{};
      if (!channel->Receive(answer)) throw std::runtime_error("the receiver failed");
    }
    return static_cast<double>(number - first) * size / 0x1p30;
  };
  const auto cpu_seconds = [&] { return OwnCpuSeconds() + CpuSecondsOf(*receiver); };
  send_for(0);
  send_for(kWarmUpSeconds);
  const double cpu_before = cpu_seconds();
  const Instant start = Now();
  const double gib = send_for(kTimedSeconds);
  const double seconds = SecondsSince(start);
  const double cpu = cpu_seconds() - cpu_before;

  channel.reset();
  shutdown(connection.get(), SHUT_WR);
  if (receiver->Wait() != 0) throw std::runtime_error("the receiver failed");
  return {{"gib_per_s", gib / seconds}, {"cpu_s_per_gib", cpu / gib}};
}

void ServeStream(const std::string& method, int size, int port) {
  const StampedBuffer buffer = Checked(StampedBuffer::Allocate(size));
  const FileDescriptor connection = Connect(kLoopback, port);
  const std::unique_ptr<Channel> channel = MakeChannel(method, connection.get(), /*sends=*/false);
  for (uint64_t number = 0; channel->Receive(BytesOf(buffer)); ++number) {
    channel->Send(std::array<std::byte, 1>{});
    CheckBytes(buffer.Holds(number, CoverageOf(number)));
  }
}

}  // namespace tensorferry::baselines
