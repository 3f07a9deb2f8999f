// What metrics, and a trace as well, add to a ping-pong between two processes.

#include <filesystem>

#include "perf/scenarios/scenarios.h"

namespace tensorferry::scenarios {
namespace {

constexpr int kSlices = 21;
// Short, since the machine's speed drifts, but long enough for a trace to be collected twice.
constexpr double kSliceSeconds = 0.55;

// Each process has a worker without metrics, task 0, and one with.
struct Endpoint {
  Endpoint(const std::string& job, const std::string& master, const std::string& transport,
           int size)
      : members{Member(job + "/0", master, transport),
                Member(job + "/1", master, transport, WithMetrics)},
        buffer(Checked(StampedBuffer::Allocate(size))) {}

  std::array<Member, 2> members;
  StampedBuffer buffer;
};

// Returns the one-way time of a message, in seconds.
double PingPong(Endpoint& end, int task, int count, const ChildProcess& echo,
                StampedBuffer& reply) {
  Session& session = end.members[task].session;
  const SendOptions to{.to = absl::StrCat("echo/", task)};
  const RecvOptions from{.source = to.to};
  SendLine(echo.socket(), absl::StrCat(task, " ", count));
  const Instant start = Now();
  for (int i = 0; i < count; ++i) {
    end.buffer.Write(i, Coverage::kStamps);
    const Future<void> sent = session.Send("ping", end.buffer.view(), to);
    Check(session.Recv("pong", reply.view(), from).Wait().status());
    Check(sent.Wait());
    CheckBytes(reply.Holds(i, Coverage::kStamps));
  }
  const double seconds = SecondsSince(start);
  ReadReply(echo);
  return seconds / (2 * count);
}

}  // namespace

void ServeEcho(const std::string& master, const std::string& transport, int size) {
  Endpoint end("echo", master, transport, size);
  const StampedBuffer other = Checked(StampedBuffer::Allocate(size));
  ServeCommands([&](const std::string& line) {
    const int task = std::stoi(line);
    Session& session = end.members[task].session;
    const SendOptions to{.to = absl::StrCat("caller/", task)};
    const RecvOptions from{.source = to.to};
    std::optional<Future<void>> sent;
    for (int left = std::stoi(line.substr(2)); left > 0; --left) {
      const TensorView view = (left % 2 == 0 ? end.buffer : other).view();
      Check(session.Recv("ping", view, from).Wait().status());
      if (sent) Check(sent->Wait());
      sent = session.Send("pong", view, to);
    }
    if (sent) Check(sent->Wait());
    return 0;
  });
}

Trace StartUnwrittenTrace(const Master& master) {
  Client client = Checked(Client::Connect({.master = master.address(), .credentials = {}}));
  return Checked(client.StartTrace(std::filesystem::temp_directory_path() / "unwritten.json"));
}

ResultRow MeasureMonitoringOverhead(const std::string& transport, int size) {
  const Master master = StartMaster();
  const auto echo = StartChild("serve-echo", master.address(), transport, size);
  Endpoint end("caller", master.address(), transport, size);
  StampedBuffer reply = Checked(StampedBuffer::Allocate(size));
  for (int task : {0, 1}) PingPong(end, task, 100, *echo, reply);
  const auto count = static_cast<int>(kSliceSeconds / 2 / PingPong(end, 0, 200, *echo, reply)) + 1;

  std::vector<Round> with_metrics;
  std::vector<Round> with_trace;
  for (int slice = 0; slice < kSlices; ++slice) {
    const double metered = PingPong(end, 1, count, *echo, reply);
    const double off = PingPong(end, 0, count, *echo, reply);
    with_metrics.emplace_back(metered, off);
    const Trace trace = StartUnwrittenTrace(master);
    with_trace.emplace_back(PingPong(end, 1, count, *echo, reply), off);
  }
  const auto [metered, unmetered] = MedianRound(with_metrics);
  const auto [traced, untraced] = MedianRound(with_trace);
  return {{"metered_us", metered * 1e6},
          {"unmetered_us", unmetered * 1e6},
          {"traced_us", traced * 1e6},
          {"untraced_us", untraced * 1e6}};
}

}  // namespace tensorferry::scenarios
