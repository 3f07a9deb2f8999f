#include <array>

#include "perf/baselines/baselines.h"
#include "perf/baselines/sockets.h"

namespace tensorferry::baselines {

// Like `tensorferry bench`, it pings without a pause, and reports halves of round trips.
ResultRow MeasureRoundTrips(const std::string& host, int port, int seconds) {
  const FileDescriptor connection = Connect(host, port);
  Latencies latencies;
  uint64_t number = 0;
  for (const Instant start = Now(); number == 0 || SecondsSince(start) < seconds;) {
    const Instant sent = Now();
    uint64_t answer = 0;
    SendAll(connection.get(), std::as_bytes(std::span(&++number, 1)));
    if (!ReceiveAll(connection.get(), std::as_writable_bytes(std::span(&answer, 1))))
      throw std::runtime_error("the echo hung up");
    latencies.Add((Now() - sent) / 2);
    CheckBytes(answer == number);
  }
  return {{"p50_us", latencies.QuantileMicros(0.5)},
          {"p99_us", latencies.QuantileMicros(0.99)},
          {"messages_per_s", 2 * static_cast<double>(number) / seconds}};
}

void ServeEcho(const std::string& host, int port) {
  const FileDescriptor connection = Accept(Listen(host, port));
  for (std::array<std::byte, sizeof(uint64_t)> ping{}; ReceiveAll(connection.get(), ping);)
    SendAll(connection.get(), ping);
}

}  // namespace tensorferry::baselines
