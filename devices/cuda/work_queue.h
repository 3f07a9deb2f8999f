#pragma once

#include <array>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "devices/cuda/context.h"

namespace tensorferry {

// Buffers that must live until the queued work has run.
using HeldBuffers = std::vector<MemoryOwner>;

// Queues work on our streams of one GPU, and polls events, on the "ferry-gpu" thread. Even those
// calls can wait, for a full queue or for a lock that the driver holds on another thread. A CudaGpu
// owns it, since it must live as long as the process. Any thread may call it.
class CudaWorkQueue {
 public:
  // None of these waits for another, or for a caller's work.
  enum Stream { kOut, kIn, kCompute, kTables, kStreamCount };

  struct Work {
    Stream stream;
    std::function<absl::Status(CUstream stream, HeldBuffers& held)> queue;
    std::function<void()> then = nullptr;  // Runs before the event, if the work succeeded.
  };

  explicit CudaWorkQueue(PrimaryContext& context) : context_(context) {}

  // Ends `event` once the work has run, or as much of it as was queued before an error.
  void Submit(Work work, std::shared_ptr<GpuEvent> event);
  // For an event on a caller's stream. Without buffers, it is forgotten once nobody has the result.
  std::shared_ptr<GpuEvent> Watch(CudaEvent recorded, HeldBuffers held = {});
  // Only for work that is being queued.
  absl::StatusOr<CUstream> GetStream(Stream which);

 private:
  struct Item {
    Work work;
    std::shared_ptr<GpuEvent> event;
    CudaEvent recorded = {};
    HeldBuffers held = {};
    absl::Status status = absl::OkStatus();
  };

  void Add(Item item);
  void Run();
  void Start(Item& item);
  // Returns whether the item is over.
  static bool Poll(Item& item);

  PrimaryContext& context_;
  std::array<CUstream, kStreamCount> streams_ = {};
  std::atomic<bool> has_added_ = false;  // Lets the thread spin without the mutex.
  Mutex mutex_;
  CondVar added_signal_;
  std::list<Item> added_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry
