// Benchmarks of whole jobs.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "perf/common/helpers.h"
#include "perf/common/stamped_buffer.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::scenarios {

// Each returns its figures, having checked every byte that it timed.
nlohmann::json MeasureScatter(const std::string& transport);
nlohmann::json MeasureSync(const std::string& transport, bool reshards);
nlohmann::json MeasureFanOut(const std::string& transport);
nlohmann::json MeasurePlanning();
nlohmann::json MeasureSnapshot();
nlohmann::json MeasureGraphMove(const std::string& transport);
nlohmann::json MeasureTrivialStep(const std::string& transport);
nlohmann::json MeasureLargeGraph();
nlohmann::json MeasureElements(const std::string& transport);
nlohmann::json MeasureDispatch(bool has_consumers);
nlohmann::json MeasureLargeJob();
nlohmann::json MeasureRecording(const std::string& transport, int size);
// Of "tensors", "keys" or "sessions".
nlohmann::json MeasureMany(const std::string& what, int count);

// That many messages, for a tool that counts what they cost. `form` is "eager", "announced", or
// "metered": eager, with metrics. "traced": with a trace as well.
void Exchange(const std::string& transport, const std::string& form, int size, int count);

void ServeBlocks(const std::string& master, const std::string& transport);
void ServeEcho(const std::string& master, const std::string& transport, int size);
void ServeGraph(const std::string& transport);
void ServeElements(const std::string& master, const std::string& transport);
void ServeDispatcher(const std::string& state_dir);
void ServeTrainer(const std::string& master, const std::string& transport, int task, int trainers,
                  int tensors);
void ServeRollout(const std::string& master, const std::string& transport, int task, int tensors);

inline constexpr int kRounds = 5;

// A worker in the one session.
struct Member {
  using Adjust = std::function<void(WorkerOptions&)>;

  Member(const std::string& name, const std::string& master, const std::string& transport,
         const Adjust& adjust = {})
      : worker(Start({.name = name,
                      .master = master,
                      .transport = Checked(ParseTransport(transport)),
                      .timeout = absl::Minutes(2),
                      .gpu = {.devices = std::vector<int>()},
                      .credentials = {}},
                     adjust)),
        session(Checked(worker.Join("scenario"))) {}

  static Worker Start(WorkerOptions options, const Adjust& adjust) {
    if (adjust) adjust(options);
    return Checked(Worker::Start(options));
  }

  Worker worker;
  Session session;
};

inline Member::Adjust WithOps(std::vector<Op> ops) {
  return [ops = std::move(ops)](WorkerOptions& options) { options.ops = ops; };
}
inline void WithMetrics(WorkerOptions& options) { options.metrics = "127.0.0.1"; }
Trace StartUnwrittenTrace(const Master& master);

inline Master StartMaster() {
  return Checked(Master::Start({.listen = "127.0.0.1:0", .credentials = {}}));
}

// The round whose share of the baseline is the median. The machine's speed drifts between rounds.
inline std::pair<double, double> MedianRound(std::vector<std::pair<double, double>> seconds) {
  std::sort(seconds.begin(), seconds.end(),
            [](const auto& a, const auto& b) { return a.first / a.second < b.first / b.second; });
  return seconds[seconds.size() / 2];
}

inline nlohmann::json Compare(uint64_t bytes,
                              const std::vector<std::pair<double, double>>& seconds) {
  const auto [ours, contiguous] = MedianRound(seconds);
  const double gib = static_cast<double>(bytes) / 0x1p30;
  return {{"gib_per_s", gib / ours}, {"contiguous_gib_per_s", gib / contiguous}};
}

// A helper does its part of the baseline when it is told "send": a contiguous tensor from itself.
inline double SecondsToReceive(Session& session, const ChildProcess& helper,
                               const TensorView& out) {
  const Future<Message> received = session.Recv("contiguous", out, {.source = kAny});
  const Instant start = Now();
  SendLine(helper.socket(), "send");
  Check(received.Wait().status());
  const double seconds = SecondsSince(start);
  AnswerOf(helper);
  return seconds;
}

}  // namespace tensorferry::scenarios
