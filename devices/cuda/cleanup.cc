#include "devices/cuda/cleanup.h"

#include <thread>
#include <utility>

#include "base/clock.h"

namespace tensorferry {
namespace {

constexpr Nanos kStreamPollInterval = std::chrono::microseconds(200);
constexpr Nanos kMaxWaitForIdle = std::chrono::milliseconds(500);

// The default stream counts as capturing while a stream that it waits for is.
bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return Cuda().cuStreamIsCapturing(stream, &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// A capture may begin at any moment. Recording an event in it does no harm, unlike querying the
// stream or that event.
CudaEvent RecordOutsideCapture(CUstream stream) {
  while (true) {
    CudaEvent event;
    if (!IsCapturing(stream)) {
      const bool recorded = event.Record(stream).ok();
      if (!IsCapturing(stream)) return recorded ? std::move(event) : CudaEvent();
    }
    std::this_thread::sleep_for(kStreamPollInterval);
  }
}

}  // namespace

void CudaCleanup::AddStreams(std::span<void* const> streams) {
  const MutexLock lock(mutex_);
  for (void* stream : streams) streams_.insert(static_cast<CUstream>(stream));
}

std::shared_ptr<GpuEvent> CudaCleanup::AddWork(std::shared_ptr<GpuEvent> event) {
  const MutexLock lock(mutex_);
  work_.push_back(event);
  // Two for each that is added, so that the list shrinks although some events live long.
  for (int i = 0; i < 2 && !work_.empty(); ++i) {
    const std::shared_ptr<GpuEvent> oldest = work_.front().lock();
    work_.pop_front();
    if (oldest != nullptr && !oldest->Poll()) work_.push_back(oldest);
  }
  return event;
}

void CudaCleanup::Add(std::function<void()> task, bool waits) {
  const MutexLock lock(mutex_);
  if (releases_.empty() && frees_.empty()) thread_.Post([this] { return RunTasks(); });
  (waits ? frees_ : releases_).push_back(std::move(task));
}

bool CudaCleanup::AwaitStreams() {
  MutexLock lock(mutex_);
  const std::set<CUstream> streams = streams_;
  GpuEvents work;
  for (const std::weak_ptr<GpuEvent>& each : work_) work.push_back(each.lock());
  lock.Unlock();
  std::vector<CudaEvent> events;
  events.reserve(streams.size());
  for (CUstream stream : streams) events.push_back(RecordOutsideCapture(stream));
  int pauses = 0;
  for (const CudaEvent& event : events) {
    for (; !event.Query(); ++pauses) std::this_thread::sleep_for(kStreamPollInterval);
  }
  for (const std::shared_ptr<GpuEvent>& event : work) {
    for (; event && !event->Poll(); ++pauses) std::this_thread::sleep_for(kStreamPollInterval);
  }
  return pauses <= 1;
}

absl::Status CudaCleanup::RunTasks() {
  MutexLock lock(mutex_);
  std::vector<std::function<void()>> releases = std::exchange(releases_, {});
  const std::vector<std::function<void()>> frees = std::exchange(frees_, {});
  lock.Unlock();
  const CudaScope scope(context_.get());
  FERRY_RETURN_IF_ERROR(scope.status());
  bool idle = AwaitStreams();
  for (std::function<void()>& release : releases) std::exchange(release, nullptr)();
  for (const Instant limit = Now() + kMaxWaitForIdle; !frees.empty() && !idle && Now() < limit;) {
    idle = AwaitStreams();
  }
  for (const std::function<void()>& free : frees) free();
  return absl::OkStatus();
}

}  // namespace tensorferry
