#pragma once

#include <map>
#include <memory>
#include <thread>

#include "jobs/worker/attempt.h"

namespace tensorferry {

// Runs jobs' tasks on a worker, which owns it. One thread pulls tasks from the master and another
// reports their ends, so that a report never has to interrupt the waiting pull.
class TaskRunner {
 public:
  // `open_to_anyone`: whether the worker is insecure, and has no credentials.
  TaskRunner(JobHost& host, std::shared_ptr<const OpRegistry> ops, DataDirs dirs,
             bool open_to_anyone);

  // Call it once the worker is registered.
  absl::Status Start();
  // Gives its tasks back, and takes no more. Any thread may call it. It does not block.
  void Retire() { retired_.request_stop(); }
  // Retires, and waits until the master has been told or cannot be.
  void Stop();
  // After Stop. Returns how many sources and sinks still run at the deadline.
  int AwaitOps(Instant deadline) { return threads_->Stop(deadline); }

 private:
  void PullUntilRetired();
  absl::Status Pull();
  void Begin(v1::PullTasksResponse::Handout& handout);
  absl::StatusOr<std::shared_ptr<SessionPort>> PortOf(const v1::Job& job);
  void Leave(uint64_t job);
  void ReportUntil(const std::stop_token& stop);
  absl::Status Report(const WaitLimit& wait_limit, bool retired = false);
  std::map<uint64_t, std::shared_ptr<Attempt>> Attempts() const;

  JobHost& host_;
  const std::shared_ptr<TaskEnv> env_;
  const std::shared_ptr<KernelThreads> threads_;
  // By id, until their reports have been confirmed.
  std::map<uint64_t, std::shared_ptr<Attempt>> attempts_ ABSL_GUARDED_BY(env_->mutex);
  std::map<uint64_t, JobSession> sessions_;  // By job. Only the pulling thread uses it.

  std::stop_source retired_;
  std::jthread puller_;
  std::jthread reporter_;
};

}  // namespace tensorferry
