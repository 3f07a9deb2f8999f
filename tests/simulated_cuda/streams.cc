// Streams, events and copies.

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "tests/simulated_cuda/state.h"

struct CUevent_st {
  CUcontext context = nullptr;
  // For each stream, how much of its work comes before.
  std::vector<std::pair<CUstream, uint64_t>> marks = {};
  bool asked_before = false;
};

namespace tensorferry::simulated {
namespace {

constexpr int kHighestPriority = -5;

// Never destroyed, because an event may outlive its stream.
std::list<CUstream_st>& Streams() {
  static auto* const streams = new std::list<CUstream_st>;
  return *streams;
}

uint64_t EndOf(CUstream stream) { return stream->finished + stream->queue.size(); }

bool RunUntil(CUstream stream, uint64_t mark) {
  for (; stream->finished < mark; ++stream->finished) {
    if (controls().stalled || !stream->queue.front()()) return false;
    stream->queue.pop_front();
  }
  return true;
}

bool OnDevice(const Allocation* allocation) {
  return allocation != nullptr && allocation->kind != Allocation::kPinned;
}

void Copy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  CountTowardsFreeze(size);
  std::memcpy(Contents(to, size), Contents(from, size), size);
}

CUresult CopyNow(CUdeviceptr to, CUdeviceptr from, size_t size) {
  auto lock = Lock();
  Drain(lock, Current()->default_stream);
  std::memcpy(Contents(to, size), Contents(from, size), size);
  return CUDA_SUCCESS;
}

void Record(CUevent event, const std::vector<CUstream>& streams) {
  ++controls().events_recorded;
  *event = {event->context};
  for (CUstream stream : streams) {
    Require(stream->context == event->context, "the event is of another context than the stream");
    if (controls().ignores_earlier_work && !stream->is_urgent) continue;
    event->marks.emplace_back(stream, EndOf(stream));
  }
}

}  // namespace

void CountTowardsFreeze(size_t bytes) {
  std::atomic<int64_t>& allowance = controls().freeze_after_bytes;
  if (allowance > 0 && (allowance -= static_cast<int64_t>(bytes)) <= 0) raise(SIGSTOP);
}

CUstream NewStream(CUcontext context) { return &Streams().emplace_back(CUstream_st{context}); }

CUstream OwnStream(CUstream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
    return Current()->default_stream;
  }
  Require(stream->context == Current(), "the stream is not of the current context");
  return stream;
}

void Drain(std::unique_lock<std::recursive_mutex>& lock, CUstream only) {
  ++controls().blocking_calls;
  for (CUstream_st& stream : Streams()) {
    if (only != nullptr && only != &stream) continue;
    for (const uint64_t end = EndOf(&stream); !RunUntil(&stream, end); lock.lock()) {
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

}  // namespace tensorferry::simulated

using namespace tensorferry::simulated;

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = 0, *highest = kHighestPriority, CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  Require(flags == CU_STREAM_NON_BLOCKING, "the stream would wait for the default stream");
  const auto lock = Lock();
  *stream = NewStream(Current());
  (*stream)->is_urgent = priority == kHighestPriority;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamDestroy(CUstream /*stream*/) { return CUDA_SUCCESS; }

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return *context = stream->context, CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream /*stream*/, CUstreamCaptureStatus* status) {
  return *status = CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  auto lock = Lock();
  Drain(lock, OwnStream(stream));
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t least,
                             unsigned /*flags*/) {
  const auto lock = Lock();
  OwnStream(stream)->queue.emplace_back([address, least] {
    return std::atomic_ref(*reinterpret_cast<uint32_t*>(Contents(address, 4))) >= least;
  });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return *event = new CUevent_st{Current()}, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const auto lock = Lock();
  Record(event, {OwnStream(stream)});
  return CUDA_SUCCESS;
}

extern "C" __attribute__((visibility("default"))) CUresult cuCtxRecordEvent(CUcontext context,
                                                                            CUevent event) {
  const auto lock = Lock();
  std::vector<CUstream> streams;
  for (CUstream_st& stream : Streams()) {
    if (stream.context == context) streams.push_back(&stream);
  }
  Record(event, streams);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const auto lock = Lock();
  if (controls().faulted) return CUDA_ERROR_ILLEGAL_ADDRESS;
  const bool insists = std::exchange(event->asked_before, true);
  const bool done = std::all_of(event->marks.begin(), event->marks.end(), [&](const auto& mark) {
    return mark.first->finished >= mark.second || (insists && RunUntil(mark.first, mark.second));
  });
  return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  auto lock = Lock();
  const Allocation* target = Find(to);
  const Allocation* source = Find(from);
  const auto is_own = [](const Allocation* end) {
    return OnDevice(end) && end->context == Current();
  };
  Require(is_own(target) || is_own(source), "neither end of the copy is of the current context");
  ++controls().copies;
  if (!OnDevice(target) || !OnDevice(source)) {
    controls().bytes_through_host += static_cast<int64_t>(size);
  }
  OwnStream(stream)->queue.emplace_back([=] { return Copy(to, from, size), true; });
  if (target == nullptr || source == nullptr) Drain(lock, OwnStream(stream));  // It is pageable.
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return CopyNow(to, reinterpret_cast<CUdeviceptr>(from), size);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return CopyNow(reinterpret_cast<CUdeviceptr>(to), from, size);
}
