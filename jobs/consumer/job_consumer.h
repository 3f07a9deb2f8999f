#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "jobs/consumer/delivery_tracker.h"
#include "jobs/job_host.h"
#include "runtime/rendezvous/receive_operation.h"
#include "tensorferry/job.h"

namespace tensorferry {

// One consumer of a job. It keeps receives posted, which is all the prefetch and back-pressure that
// it needs, and has a thread that tells the master what it has taken. Any thread may call it.
class JobConsumer {
 public:
  JobConsumer(JobHost& host, ConsumeOptions options) : host_(host), options_(std::move(options)) {}
  ~JobConsumer();

  absl::Status Start(const std::string& job, const WaitLimit& wait_limit);
  absl::StatusOr<std::optional<Element>> Next(const WaitLimit& wait_limit);
  void Close(const absl::Status& reason);
  const v1::Job& job() const { return job_; }

 private:
  struct Bell;

  absl::Status AwaitJob(const std::string& name, const WaitLimit& wait_limit);
  absl::Status Attach(const WaitLimit& wait_limit);
  void ReportUntil(const std::stop_token& stop);
  absl::Status Report(bool leaving, const WaitLimit& wait_limit);
  void Ring();

  // Under both mutex_ and the engine's lock.
  absl::Status PostReceives();
  // Handles what has arrived, up to the first new element if that is `wanted`.
  absl::StatusOr<std::optional<Element>> Reap(bool wanted);
  // So that a task finishes even if Next is not called after its last element.
  void ReapEnds();

  JobHost& host_;
  const ConsumeOptions options_;
  const uint64_t id_ = RandomId();
  v1::Job job_;
  JobSession session_;
  std::shared_ptr<Bell> bell_;

  std::mutex mutex_;
  std::condition_variable_any has_news_;
  std::list<std::shared_ptr<ReceiveOperation>> receives_;
  Deliveries deliveries_;
  bool attached_ = false;
  std::optional<absl::Status> outcome_;  // OK once nothing is left for it.
  std::string waiting_for_;

  std::once_flag closed_;
  std::jthread reporter_;
  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
};

}  // namespace tensorferry
