#include "devices/cuda/work_queue.h"

#include <pthread.h>

#include <thread>
#include <utility>

#include "base/clock.h"
#include "base/exhaustion.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// Waking the thread takes about as long as a copy of 100 MB, so it spins for a while first.
constexpr Nanos kSpinWhileWaiting = 2ms;
constexpr Nanos kSpinWhileIdle = 500us;
constexpr Nanos kPollInterval = 100us;
constexpr Nanos kEndWhenIdleFor = 1s;

}  // namespace

void CudaWorkQueue::Submit(Work work, std::shared_ptr<GpuEvent> event) {
  Add({std::move(work), std::move(event)});
}

std::shared_ptr<GpuEvent> CudaWorkQueue::Watch(CudaEvent recorded, HeldBuffers held) {
  auto event = std::make_shared<GpuEvent>();
  Add({{}, event, std::move(recorded), std::move(held)});
  return event;
}

void CudaWorkQueue::Add(Item item) {
  const MutexLock lock(mutex_);
  absl::Status started;
  if (!running_) started = CatchExhaustion([this] { std::thread([this] { Run(); }).detach(); });
  running_ = started.ok();
  if (!running_) {
    // Work on a caller's stream is already queued, so its buffers wait for the next thread.
    std::exchange(item.event, std::make_shared<GpuEvent>())->End(started);
    if (item.held.empty()) return;
  }
  added_.push_back(std::move(item));
  has_added_ = true;
  added_signal_.NotifyOne();
}

absl::StatusOr<CUstream> CudaWorkQueue::GetStream(Stream which) {
  CUstream& stream = streams_.at(which);
  if (stream != nullptr) return stream;
  int lowest = 0;
  int highest = 0;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuCtxGetStreamPriorityRange, &lowest, &highest));
  FERRY_RETURN_IF_ERROR(
      FERRY_CUDA(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, highest));
  return stream;
}

void CudaWorkQueue::Start(Item& item) {
  if (!item.work.queue) return;
  const CudaScope scope(context_.get());
  const absl::StatusOr<CUstream> stream =
      scope.status().ok() ? GetStream(item.work.stream) : scope.status();
  item.status = stream.status();
  if (!stream.ok()) return;
  item.status = item.work.queue(*stream, item.held);
  const absl::Status recorded = item.recorded.Record(*stream);
  if (!recorded.ok()) Cuda().cuStreamSynchronize(*stream);
  item.status.Update(recorded);
}

bool CudaWorkQueue::Poll(Item& item) {
  if (!item.work.queue && item.held.empty() && item.event.use_count() == 1) return true;
  const std::optional<absl::Status> outcome = item.recorded.Query();
  if (!outcome) return false;
  item.status.Update(*outcome);
  if (item.status.ok() && item.work.then) item.work.then();
  item.held.clear();  // First, so that whoever waits for the event can reuse them.
  item.event->End(item.status);
  return true;
}

void CudaWorkQueue::Run() {
  pthread_setname_np(pthread_self(), "ferry-gpu");
  std::list<Item> pending;
  for (Instant last_progress = Now();;) {
    const bool spins =
        Now() - last_progress < (pending.empty() ? kSpinWhileIdle : kSpinWhileWaiting);
    std::list<Item> added;
    if (!spins || has_added_) {
      const MutexLock lock(mutex_);
      added_signal_.WaitUntil(mutex_, Now() + (pending.empty() ? kEndWhenIdleFor : kPollInterval),
                              [this] { return has_added_.load(); });
      running_ = !pending.empty() || !added_.empty();
      if (!running_) return;
      added.swap(added_);
      has_added_ = false;
    }
    for (Item& item : added) Start(item);
    const bool has_started = !added.empty();
    pending.splice(pending.end(), added);
    if (pending.remove_if(Poll) > 0 || has_started) {
      last_progress = Now();
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace tensorferry
