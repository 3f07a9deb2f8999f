#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

#include "control/master/worker_registry.h"
#include "control/rpc/reply.h"
#include "jobs/master/job.h"

namespace tensorferry {

// A worker that pulls tasks, as the master knows it.
struct TaskWorker {
  bool can_take() const { return reply != nullptr && room > 0; }
  void Give(const v1::Job& job, v1::Assignment assignment);

  uint64_t incarnation = 0;
  std::string name;
  bool retired = false;

  // Its pull, while that waits.
  Reply<v1::PullTasksResponse> reply;
  CallTimes times;
  absl::flat_hash_set<uint64_t> running;
  absl::flat_hash_set<uint64_t> ended;
  size_t room = 0;
  std::vector<uint64_t> jobs;

  // Found anew in each round.
  absl::flat_hash_set<uint64_t> wanted;
  bool has_suspect = false;
  v1::PullTasksResponse response;
};

// The workers that pull tasks. Not thread-safe. It has no clock of its own.
class TaskWorkerTable {
 public:
  explicit TaskWorkerTable(const WorkerRegistry& registry) : registry_(registry) {}

  void Pull(const WorkerRegistry::Entry& worker, const v1::PullTasksRequest& request,
            const CallTimes& times, const Reply<v1::PullTasksResponse>& reply);
  void OnReported(uint64_t incarnation, uint64_t attempt);
  void Retire(uint64_t incarnation);

  // One round of the dispatcher's, in order.
  void BeginRound(Nanos span);
  // An attempt that runs is thereby wanted.
  Job::Fate FateOf(const Job::Turn& turn);
  // Those that have the job's ops and match its filters, and are not draining.
  const std::vector<TaskWorker*>& FitFor(const v1::Job& job);
  void WithdrawHandouts();
  // Answers the pulls that have news or no more time.
  void EndRound(Instant now, const std::function<bool(uint64_t job)>& is_running);

  bool IsAlive(uint64_t incarnation) const;
  void Shutdown();

 private:
  const WorkerRegistry& registry_;
  std::map<uint64_t, TaskWorker> hands_;  // By incarnation.
  absl::flat_hash_set<uint64_t> just_gone_;
  absl::flat_hash_map<uint64_t, std::vector<TaskWorker*>>
      fit_;  // By job, until the task_workers changes.
  Nanos age_ = {};
};

}  // namespace tensorferry
