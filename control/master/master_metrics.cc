// The pages that a master serves to Prometheus.

#include <algorithm>

#include <nlohmann/json.hpp>

#include "control/master/master_core.h"

namespace tensorferry {
namespace {

void AddWorkers(const WorkerRegistry& registry, MetricsPage& page) {
  const std::vector<const WorkerRegistry::Entry*> workers = registry.List();
  page.Gauge("workers", "Registered workers.").Add(workers.size());
  page.Gauge("lame_ducks", "Workers that are shutting down.")
      .Add(std::ranges::count_if(workers, &WorkerRegistry::Entry::lame_duck));
  page.Counter("lost_workers_total", "Workers that were removed as dead.").Add(registry.lost());
  page.Counter("missed_heartbeats_total", "Heartbeats that did not come in time.")
      .Add(registry.missed_heartbeats());
}

void AddSessions(const SessionTable& sessions, MetricsPage& page) {
  page.Gauge("sessions", "Open sessions.").Add(sessions.records().size());
  page.Counter("expired_sessions_total", "Sessions that were collected when their lease ran out.")
      .Add(sessions.expired());
  page.Gauge("session_members", "The members of each session.");
  for (const auto& [name, record] : sessions.records()) {
    page.Add(record.members().size(), {{"session", name}});
  }
  const auto add_steps = [&](uint64_t StepCounts::*count) {
    for (const auto& [name, record] : sessions.records()) {
      if (record.graph().size() > 0) page.Add(record.steps.counts().*count, {{"session", name}});
    }
  };
  page.Counter("steps_total", "Steps of each session's graph.");
  add_steps(&StepCounts::steps);
  page.Counter("failed_steps_total", "Those of them that failed.");
  add_steps(&StepCounts::failed);
}

void AddJobs(const v1::ListJobsResponse& jobs, MetricsPage& page) {
  page.Gauge("job_tasks", "The tasks of each running job, by state.");
  for (const v1::JobStatus& job : jobs.jobs()) {
    const v1::JobProgress& progress = job.progress();
    if (progress.state() != v1::JobProgress::RUNNING) continue;
    const std::string& name = job.job().spec().name();
    page.Add(job.open(), {{"name", name}, {"state", "open"}});
    page.Add(progress.finished(), {{"name", name}, {"state", "finished"}});
    page.Add(progress.skipped(), {{"name", name}, {"state", "skipped"}});
  }
}

}  // namespace

MetricsPage MasterCore::Metrics() const {
  MetricsPage page("tensorferry_master_");
  AddWorkers(registry_, page);
  AddSessions(table_, page);
  if (jobs_) AddJobs(jobs_->Answer(v1::ListJobsRequest()).value_or(v1::ListJobsResponse()), page);
  return page;
}

std::string MasterCore::MetricsTargets() const {
  nlohmann::json groups = nlohmann::json::array();
  for (const WorkerRegistry::Entry* entry : registry_.List()) {
    if (entry->metrics_address.empty()) continue;
    groups.push_back({{"targets", nlohmann::json::array({entry->metrics_address})},
                      {"labels", {{"worker", entry->worker.name()}}}});
  }
  return groups.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

}  // namespace tensorferry
