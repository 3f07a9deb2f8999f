#include "perf/bench/driver/run_bench.h"

#include <future>

#include "base/status.h"
#include "perf/bench/driver/trial.h"
#include "perf/bench/report/outliers.h"

namespace tensorferry::bench {
namespace {

constexpr double kSlowBelow = 0.8;

// Runs the trials of one workload and size.
class Series {
 public:
  Series(const Plan& plan, AgentGroup& group, const std::stop_token& cancel,
         const OnTrial& on_trial)
      : plan_(plan), group_(group), cancel_(cancel), on_trial_(on_trial) {}

  void Run(const Flow& kind, Report& report) {
    for (std::vector<Trial>& round :
         IntoRounds(TrialsOf(plan_, kind, group_.agents()), group_.agents())) {
      std::vector<std::vector<Row>> results = RunRound(round);
      for (size_t i = 0; i < results.size(); ++i) {
        finished_.push_back({std::move(round[i]), rows_.size()});
        std::ranges::move(results[i], std::back_inserter(rows_));
      }
    }
    if (plan_.pattern == Pattern::kAllPairs || !plan_.nics.empty() || plan_.fail_below) {
      Mark();
      if (plan_.pattern == Pattern::kAllPairs) ConfirmSlowLinks();
      std::ranges::move(DescribeOutliers(rows_, group_.agents()),
                        std::back_inserter(report.findings));
    }
    for (const FinishedTrial& finished : finished_) {
      const std::span<Row> rows = RowsOf(finished);
      if (const auto total = TotalOf(rows)) report.totals.push_back(*total);
    }
    std::ranges::move(rows_, std::back_inserter(report.rows));
  }

 private:
  struct FinishedTrial {
    Trial trial;
    size_t first_row;
  };

  std::span<Row> RowsOf(const FinishedTrial& finished) {
    return std::span(rows_).subspan(finished.first_row, finished.trial.flows.size());
  }

  // Runs each trial on a thread of its own. Returns no rows once cancelled.
  std::vector<std::vector<Row>> RunRound(std::vector<Trial> round) {
    if (cancel_.stop_requested()) return {};
    const absl::Status started = group_.EnsureRunning();
    std::vector<std::future<std::vector<Row>>> running;
    for (Trial& trial : round) {
      trial.error.Update(started);
      running.push_back(std::async(std::launch::async, RunTrial, std::cref(plan_), std::cref(trial),
                                   std::ref(group_), cancel_));
    }
    std::vector<std::vector<Row>> results;
    results.reserve(running.size());
    for (auto& trial : running) results.push_back(trial.get());
    if (cancel_.stop_requested()) return {};
    for (const std::vector<Row>& rows : results) on_trial_(rows, TotalOf(rows));
    return results;
  }

  void Mark() { MarkOutliers(rows_, plan_.fail_below.value_or(kSlowBelow)); }

  // Measures slow links again, alone: other trials' traffic or a passing load may have slowed them.
  void ConfirmSlowLinks() {
    for (const FinishedTrial& finished : finished_) {
      const std::span<Row> rows = RowsOf(finished);
      if (std::ranges::none_of(rows, &Row::slow)) continue;
      for (const std::vector<Row>& again : RunRound({finished.trial})) {
        for (size_t i = 0; i < rows.size(); ++i) {
          if (!again[i].ok() || again[i].messages_per_s() > rows[i].messages_per_s())
            rows[i] = again[i];
        }
      }
    }
    Mark();
  }

  const Plan& plan_;
  AgentGroup& group_;
  const std::stop_token& cancel_;
  const OnTrial& on_trial_;
  std::vector<FinishedTrial> finished_;
  std::vector<Row> rows_;
};

}  // namespace

Report RunBench(const Plan& plan, AgentGroup& group, const std::stop_token& cancel,
                const OnTrial& on_trial) {
  Report report{plan, group.agents()};
  for (const Flow& kind : Sweep(plan)) Series(plan, group, cancel, on_trial).Run(kind, report);
  return report;
}

absl::Status CheckReport(const Report& report) {
  constexpr auto kFailed = absl::StatusCode::kUnknown;
  const size_t all = report.rows.size();
  if (all == 0) return Error(kFailed, "nothing was measured");
  if (const size_t failed = all - std::ranges::count_if(report.rows, &Row::ok))
    return Error(kFailed, failed, " of ", all, " measurements failed");
  if (const auto slow = std::ranges::count_if(report.rows, &Row::slow);
      slow > 0 && report.plan.fail_below) {
    return Error(kFailed, slow, " of ", all, " measurements are below ", *report.plan.fail_below,
                 " of a typical link");
  }
  if (report.regressions.empty()) return absl::OkStatus();
  return Error(kFailed, "regressions from the baseline: ", report.regressions.size());
}

}  // namespace tensorferry::bench
