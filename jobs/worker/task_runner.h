#pragma once

#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "jobs/worker/attempt.h"

namespace tensorferry {

// A worker's side of the data service. One thread pulls tasks and another reports their ends, so
// that a pull never has to be given up.
class TaskRunner {
 public:
  // `open_to_anyone`: whether the worker is insecure, and has no credentials.
  TaskRunner(JobHost& host, std::shared_ptr<const OpRegistry> ops, DataDirs dirs,
             bool open_to_anyone);

  // Once the worker is registered.
  absl::Status Start();
  // Gives its tasks back, and takes no more. It does not block. Repeatable.
  void Retire() { retired_.request_stop(); }
  // Retires, and tells the master if it is there.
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
  // By id, until their reports have been confirmed. Under the env's mutex.
  std::map<uint64_t, std::shared_ptr<Attempt>> attempts_;
  std::map<uint64_t, JobSession> sessions_;  // By job. The puller's.

  std::stop_source retired_;
  std::jthread puller_;
  std::jthread reporter_;
};

}  // namespace tensorferry
