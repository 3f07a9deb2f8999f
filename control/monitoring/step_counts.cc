#include "control/monitoring/step_counts.h"

#include <algorithm>

namespace tensorferry {
namespace {

template <typename List>
auto StartOfLast(const List& list, uint64_t count) {
  return list.end() - static_cast<int>(std::min<uint64_t>(count, list.size()));
}

}  // namespace

void StepReporter::Count(uint64_t member_id, Nanos latency, bool failed) {
  Entry& entry = entries_[member_id];
  ++entry.steps;
  if (failed) ++entry.failed;
  entry.AddLatency(latency.count());
}

void StepReporter::AddUnconfirmed(StepReports& reports) const {
  for (const auto& [member_id, entry] : entries_) {
    if (entry.steps == entry.confirmed) continue;
    v1::StepReport& report = *reports.Add();
    report.set_member_id(member_id);
    report.set_steps(entry.steps);
    report.set_failed(entry.failed);
    report.mutable_latencies_ns()->Add(
        StartOfLast(entry.latencies_ns, entry.steps - entry.confirmed), entry.latencies_ns.end());
  }
}

void StepReporter::Confirm(const StepReports& reports,
                           const std::function<bool(uint64_t)>& is_member) {
  for (const v1::StepReport& report : reports) {
    const auto found = entries_.find(report.member_id());
    if (found == entries_.end()) continue;
    found->second.confirmed = std::max(found->second.confirmed, report.steps());
  }
  std::erase_if(entries_, [&](const auto& entry) {
    return entry.second.confirmed >= entry.second.steps && !is_member(entry.first);
  });
}

void StepAggregator::Add(const v1::StepReport& report) {
  Reported& reported = reported_[report.member_id()];
  if (report.steps() <= reported.steps || report.failed() < reported.failed) return;
  const auto& latencies = report.latencies_ns();
  std::for_each(StartOfLast(latencies, report.steps() - reported.steps), latencies.end(),
                [this](int64_t latency) { counts_.AddLatency(latency); });
  counts_.steps += report.steps() - reported.steps;
  counts_.failed += report.failed() - reported.failed;
  reported = {report.steps(), report.failed()};
}

}  // namespace tensorferry
