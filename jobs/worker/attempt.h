#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>

#include "base/mutex.h"
#include "graph/ops/kernel_threads.h"
#include "graph/ops/op_registry.h"
#include "jobs/job_host.h"
#include "jobs/worker/file_ops.h"
#include "tensorferry/op.h"

namespace tensorferry {

// Carries an Attempt's elements from its source's thread to its sink's. nullopt marks the end.
class ElementQueue {
 public:
  absl::Status Push(std::optional<Element> element, const std::stop_token& cancel) {
    const MutexLock lock(mutex_);
    changed_.wait(mutex_, cancel, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return elements_.size() < kCapacity;
    });
    if (cancel.stop_requested()) return Unwanted();
    elements_.push_back(std::move(element));
    changed_.notify_all();
    return absl::OkStatus();
  }

  // The end stays in the queue, so later calls return it too.
  absl::StatusOr<std::optional<Element>> Pop(const std::stop_token& cancel) {
    const MutexLock lock(mutex_);
    changed_.wait(mutex_, cancel,
                  [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !elements_.empty(); });
    if (cancel.stop_requested()) return Unwanted();
    std::optional<Element> element = std::move(elements_.front());
    if (element) elements_.pop_front();
    changed_.notify_all();
    return element;
  }

  static absl::Status Unwanted() { return absl::CancelledError("the task is no longer wanted"); }

 private:
  static constexpr size_t kCapacity = 2;

  Mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::optional<Element>> elements_ ABSL_GUARDED_BY(mutex_);
};

// What a TaskRunner shares with its attempts, which may outlive it and the worker.
struct TaskEnv {
  const std::shared_ptr<ProgressEngine> engine;
  const DeviceManager devices;
  const std::shared_ptr<const OpRegistry> ops;
  const DataDirs dirs;
  const size_t allocation_limit;

  // Whether the worker, or a master that it has had, admits anyone.
  std::atomic<bool> open_to_anyone = false;
  std::atomic<size_t> busy = 0;  // Attempts whose source or sink has not returned.
  Mutex mutex = {};
  std::condition_variable_any changed = {};
  std::map<uint64_t, v1::AttemptReport> unreported ABSL_GUARDED_BY(mutex) = {};  // By attempt.
};

// One run of one task on a worker. The source runs on a pool thread, and its elements go to the
// consumer, or to the sink on a second thread. Those threads and the TaskRunner share the attempt,
// and any thread may call it.
class Attempt : public std::enable_shared_from_this<Attempt> {
 public:
  using Report = v1::AttemptReport;

  Attempt(std::shared_ptr<TaskEnv> env, std::shared_ptr<const v1::Job> job,
          v1::Assignment assignment);

  // `port` is that of the job's session, or null for a batch job.
  void Start(KernelThreads& threads, std::shared_ptr<SessionPort> port);
  // Queues the report for the master, and cancels what still runs. Only the first call counts.
  void Conclude(Report::Outcome outcome, const absl::Status& error = absl::OkStatus());
  void FailIfStalled(Instant now);

 private:
  template <typename Base>
  class Context;
  class Source;
  class Sink;

  void AddToTimeline(Instant begin, const absl::Status& status) const;
  absl::Status RunSource();
  absl::Status RunSink();
  template <typename Context>
  absl::Status CallOp(const v1::OpUse& use, Context& context);
  template <typename Tensors>
  absl::Status Emit(const Tensors& tensors, const std::string& structure, void* stream);
  template <typename Tensors>
  absl::Status Send(const Tensors& tensors, const std::string& structure, void* stream,
                    bool is_end);
  absl::Status CopyToHost(const TensorView& tensor, void* stream, Element& element) const;
  absl::Status CopyToHost(const TensorGroup& group, void* stream, Element& element) const;
  bool has_sink() const { return job_->spec().has_output(); }

  const std::shared_ptr<TaskEnv> env_;
  const std::shared_ptr<const v1::Job> job_;
  const v1::Assignment assignment_;
  const Task task_;
  std::shared_ptr<SessionPort> port_;
  ElementQueue to_sink_;

  std::stop_source cancel_;
  std::atomic<bool> concluded_ = false;
  std::atomic<uint64_t> elements_ = 0;
  std::atomic<Instant> last_progress_ = Now();  // kNever while it waits for its consumer.
};

}  // namespace tensorferry
