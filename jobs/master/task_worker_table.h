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
  bool can_take_task() const { return reply != nullptr && room > 0; }
  void AddAssignment(const v1::Job& job, v1::Assignment assignment);

  uint64_t incarnation = 0;
  std::string name;
  bool retired = false;

  // Its waiting PullTasks call, and what that said.
  Reply<v1::PullTasksResponse> reply;
  RpcContext rpc;
  absl::flat_hash_set<uint64_t> running;
  absl::flat_hash_set<uint64_t> ended;
  size_t room = 0;
  std::vector<uint64_t> jobs;

  // Computed again in each round.
  absl::flat_hash_set<uint64_t> wanted;  // The attempts that it should be running.
  bool has_suspect = false;
  v1::PullTasksResponse response;
};

// The workers that pull tasks, and their waiting calls. The dispatcher owns it. Not thread-safe.
class TaskWorkerTable {
 public:
  explicit TaskWorkerTable(const WorkerRegistry& registry) : registry_(registry) {}

  void Pull(const WorkerRegistry::Entry& registered, const v1::PullTasksRequest& request,
            const RpcContext& rpc, const Reply<v1::PullTasksResponse>& reply);
  void OnReported(uint64_t incarnation, uint64_t attempt);
  // The worker gets no more tasks.
  void Retire(uint64_t incarnation);

  // The dispatcher calls these in each round, in this order.
  void BeginRound(Nanos span);
  // Also adds a running attempt to its worker's `wanted`.
  Job::AttemptState ReviewAttempt(const Job::Turn& turn);
  // The workers that have the job's ops and match its filters, and are not draining.
  const std::vector<TaskWorker*>& EligibleFor(const v1::Job& job);
  // Takes back this round's assignments. The next round finds those attempts lost.
  void WithdrawHandouts();
  // Answers the pulls that have something to be told, or whose time is up.
  void EndRound(Instant now, const std::function<bool(uint64_t job)>& is_running);

  bool IsAlive(uint64_t incarnation) const;
  void Shutdown();

 private:
  const WorkerRegistry& registry_;
  std::map<uint64_t, TaskWorker> workers_;  // By incarnation.
  absl::flat_hash_set<uint64_t> just_gone_;
  // By job. Cleared whenever a worker comes, goes or retires.
  absl::flat_hash_map<uint64_t, std::vector<TaskWorker*>> eligible_;
  Nanos age_ = {};
};

}  // namespace tensorferry
