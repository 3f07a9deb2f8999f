#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"

#include "base/mutex.h"
#include "jobs/consumer/delivery_tracker.h"
#include "jobs/job_host.h"
#include "runtime/rendezvous/receive_operation.h"
#include "tensorferry/job.h"

namespace tensorferry {

// One consumer of a job, which the public Consumer owns. It keeps `prefetch` receives posted, which
// also gives back-pressure, and has a thread that tells the master what it has taken. Any thread
// may call it. It takes its mutex before the engine lock.
class JobConsumer {
 public:
  JobConsumer(JobHost& host, ConsumeOptions options) : host_(host), options_(std::move(options)) {}
  ~JobConsumer();

  absl::Status Start(const std::string& job, const WaitLimit& wait_limit);
  absl::StatusOr<std::optional<Element>> Next(const WaitLimit& wait_limit);
  absl::Status Wait(const WaitLimit& wait_limit);
  void Close(const absl::Status& reason);
  const v1::Job& job() const { return job_; }

 private:
  struct Waiters;

  absl::Status AwaitJob(const std::string& name, const WaitLimit& wait_limit);
  absl::Status Attach(const WaitLimit& wait_limit);
  void ReportUntil(const std::stop_token& stop);
  absl::Status Report(bool leaving, const WaitLimit& wait_limit);

  // Waits until `is_ready`, which runs under both locks, or until the stream has ended.
  absl::Status WaitUntil(const WaitLimit& wait_limit, absl::FunctionRef<bool()> is_ready);
  absl::Status PostReceives() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) REQUIRES_ENGINE;
  // Takes the duplicates and tasks' ends that have arrived, and optionally the first new element.
  absl::StatusOr<std::optional<Element>> TakeArrived(bool take_element)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) REQUIRES_ENGINE;
  // Lets a task finish even if Next is not called after its last element.
  void TakeEnds() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) REQUIRES_ENGINE;
  // Ends the stream of elements. The first outcome stays.
  void End(const absl::Status& outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) REQUIRES_ENGINE;

  JobHost& host_;
  const ConsumeOptions options_;
  const uint64_t id_ = RandomId();
  v1::Job job_;
  JobSession session_;
  std::shared_ptr<Waiters> waiters_;

  Mutex mutex_;
  std::condition_variable_any report_due_;
  std::list<std::shared_ptr<ReceiveOperation>> receives_ ABSL_GUARDED_BY(mutex_);
  DeliveryTracker deliveries_ ABSL_GUARDED_BY(mutex_);
  bool attached_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);  // OK at the job's end.
  std::string waiting_for_ ABSL_GUARDED_BY(mutex_);

  std::once_flag closed_;
  std::jthread reporter_;
  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
};

}  // namespace tensorferry
