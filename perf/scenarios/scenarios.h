// Benchmarks of whole use cases, such as a weight sync or a graph step. scripts/compare runs them.
#pragma once

#include "perf/common/harness.h"
#include "perf/common/stamped_buffer.h"

namespace tensorferry::scenarios {

// Each measurement checks every byte that it timed.
ResultRow MeasureScatter(const std::string& transport, bool mapped);
// `source` is "empty" or "snapshot".
ResultRow MeasureMapped(const std::string& source);
ResultRow MeasureSync(const std::string& transport, bool reshards);
ResultRow MeasureFanOut(const std::string& transport);
ResultRow MeasurePlanning();
ResultRow MeasureSnapshot();
ResultRow MeasureGraphMove(const std::string& transport);
ResultRow MeasureTrivialStep(const std::string& transport);
ResultRow MeasureLargeGraph();
ResultRow MeasureElements(const std::string& transport);
ResultRow MeasureDispatch(bool has_consumers);
ResultRow MeasureLargeJob();
ResultRow MeasureMonitoringOverhead(const std::string& transport, int size);
// `what` is "tensors", "keys" or "sessions".
ResultRow MeasureMany(const std::string& what, int count);

// Sends `count` messages, for a tool such as Valgrind to count their cost. `form` is "eager",
// "announced", "metered" (eager, with metrics) or "traced" (metered, with a trace).
void Exchange(const std::string& transport, const std::string& form, int size, int count);

// The main functions of child processes.
void ServeBlocks(const std::string& master, const std::string& transport, int mapped);
void ServeMapped(const std::string& master);
void ServeEcho(const std::string& master, const std::string& transport, int size);
void ServeGraph(const std::string& transport);
void ServeElements(const std::string& master, const std::string& transport);
void ServeTrainer(const std::string& master, const std::string& transport, int task, int trainers,
                  int tensors);
void ServeRollout(const std::string& master, const std::string& transport, int task, int tensors);

inline constexpr int kRounds = 5;

// A worker that has joined the scenario's session.
struct Member {
  Member(const std::string& name, const std::string& master, const std::string& transport,
         const AdjustOptions& adjust = {})
      : worker(StartWorker(name, master, transport, adjust)),
        session(Checked(worker.Join("scenario"))) {}

  Worker worker;
  Session session;
};

inline AdjustOptions WithOps(std::vector<Op> ops) {
  return [ops = std::move(ops)](WorkerOptions& options) { options.ops = ops; };
}
inline void WithMetrics(WorkerOptions& options) { options.metrics = "127.0.0.1"; }
Trace StartUnwrittenTrace(const Master& master);

// The time of what is measured, and that of its baseline.
using Round = std::pair<double, double>;

// The round with the median ratio. Rounds stay paired because the machine's speed drifts.
inline Round MedianRound(std::vector<Round> seconds) {
  std::ranges::sort(seconds, {}, [](const Round& round) { return round.first / round.second; });
  return seconds[seconds.size() / 2];
}

inline ResultRow BandwidthFigures(uint64_t bytes, const std::vector<Round>& seconds) {
  const auto [ours, contiguous] = MedianRound(seconds);
  const double gib = static_cast<double>(bytes) / 0x1p30;
  return {{"gib_per_s", gib / ours}, {"contiguous_gib_per_s", gib / contiguous}};
}

// Times the baseline: one contiguous tensor, which the child sends on the command "send".
inline double SecondsToReceive(Session& session, const ChildProcess& child, const TensorView& out) {
  const Future<Message> received = session.Recv("contiguous", out, {.source = kAny});
  const Instant start = Now();
  SendLine(child.socket(), "send");
  Check(received.Wait().status());
  const double seconds = SecondsSince(start);
  ReadReply(child);
  return seconds;
}

}  // namespace tensorferry::scenarios
