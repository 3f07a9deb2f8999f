#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "base/mutex.h"
#include "devices/cuda/context.h"
#include "devices/cuda/task_thread.h"

namespace tensorferry {

// Gives one GPU's memory back on the "ferry-cleanup" thread, once the work that is now on the known
// streams has ended: the default stream, those that the program never destroys, and any that a
// transfer is waiting for. An event for the whole context would cover the rest too, but it spoils
// any graph that is being captured. A CudaGpu owns it, since it must live as long as the process.
// Any thread may call it.
class CudaCleanup {
 public:
  explicit CudaCleanup(PrimaryContext& context) : context_(context) {}

  void AddStreams(std::span<void* const> streams);
  // For a caller's stream, which may be destroyed at any time. Returns the event.
  std::shared_ptr<GpuEvent> AddWork(std::shared_ptr<GpuEvent> event);

  // Tasks run with the context current. This one is for a task that calls no driver.
  void Release(std::function<void()> task) { Add(std::move(task), /*waits=*/false); }
  // Freeing and unmapping wait for all of the GPU's work, and the driver may hold up other threads
  // meanwhile. So these also look for a moment when the known streams are idle.
  void Free(std::function<void()> task) { Add(std::move(task), /*waits=*/true); }
  // Passes once the tasks so far have run.
  std::shared_ptr<GpuEvent> Flush() { return thread_.Post(absl::OkStatus); }

 private:
  void Add(std::function<void()> task, bool waits);
  absl::Status RunTasks();
  // Returns whether they were idle.
  bool AwaitStreams();

  PrimaryContext& context_;
  TaskThread thread_{"ferry-cleanup", TaskThread::OnFailure::kRunLater};
  Mutex mutex_;
  std::set<CUstream> streams_ ABSL_GUARDED_BY(mutex_) = {CU_STREAM_LEGACY};
  std::deque<std::weak_ptr<GpuEvent>> work_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> releases_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> frees_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
