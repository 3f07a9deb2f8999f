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
  CUstream captured_in = nullptr;
};

namespace tensorferry::simulated {
namespace {

constexpr int kHighestPriority = -5;

uint64_t EndOf(CUstream stream) { return stream->finished + stream->queue.size(); }

// In one queue, work waits for whatever was queued before it.
bool RunEarlierWork(CUstream stream);

bool RunUntil(CUstream stream, uint64_t mark) {
  for (; stream->finished < mark; ++stream->finished) {
    if (controls().stalled || (controls().has_one_queue && !RunEarlierWork(stream)) ||
        !stream->queue.front().second()) {
      return false;
    }
    stream->queue.pop_front();
  }
  return true;
}

bool RunEarlierWork(CUstream stream) {
  for (CUstream_st& other : Streams()) {
    while (other.context == stream->context && !other.queue.empty() &&
           other.queue.front().first < stream->queue.front().first) {
      if (!RunUntil(&other, other.finished + 1)) return false;
    }
  }
  return true;
}

void Await(Held& lock, CUstream stream) {
  for (const uint64_t end = EndOf(stream); !RunUntil(stream, end); lock.lock()) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void AwaitContext(Held& lock) {
  ++controls().blocking_calls;
  for (CUstream_st& stream : Streams()) {
    if (stream.context == Current()) Await(lock, &stream);
  }
}

bool OnDevice(const Allocation* allocation) {
  return allocation != nullptr && allocation->kind != Allocation::kPinned;
}

// A range of virtual memory may span several mappings.
size_t InOneMapping(CUdeviceptr address, size_t size) {
  const Allocation* found = Find(address);
  if (found == nullptr || found->kind != Allocation::kVirtual) return size;
  const CUdeviceptr end = found->start + found->size;
  Require(address + size <= end || Find(end) != nullptr, "the range leaves its mappings");
  return std::min<size_t>(size, end - address);
}

void Copy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  for (size_t done = 0, length = 0; done < size; done += length) {
    length = InOneMapping(to + done, InOneMapping(from + done, size - done));
    std::memcpy(Contents(to + done, length), Contents(from + done, length), length);
  }
}

CUresult CopyNow(CUdeviceptr to, CUdeviceptr from, size_t size) {
  auto lock = Lock();
  Drain(lock, Current()->default_stream);
  Copy(to, from, size);
  return CUDA_SUCCESS;
}

bool IsIgnored(CUstream stream) { return controls().ignores_earlier_work && !stream->is_urgent; }

void Record(CUevent event, const std::vector<CUstream>& streams) {
  ++controls().events_recorded;
  *event = {event->context};
  for (CUstream stream : streams) {
    Require(stream->context == event->context, "the event is of another context than the stream");
    if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE) event->captured_in = stream;
    if (IsIgnored(stream)) continue;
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

// Never destroyed, because an event may outlive its stream.
std::list<CUstream_st>& Streams() {
  static auto* const streams = new std::list<CUstream_st>;
  return *streams;
}

void Enqueue(CUstream stream, std::function<bool()> work) {
  static uint64_t count = 0;
  stream = OwnStream(stream);
  if (stream->capture == CU_STREAM_CAPTURE_STATUS_NONE) {
    stream->queue.emplace_back(++count, std::move(work));
  }
}

void Drain(Held& lock, CUstream stream) {
  ++controls().blocking_calls;
  Await(lock, stream);
}

void DrainContext(Held& lock) {
  HoldDriverUp(controls().waits_hold_the_lock);
  AwaitContext(lock);
  HoldDriverUp(false);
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

CUresult cuStreamQuery(CUstream stream) {
  const auto lock = Lock();
  stream = OwnStream(stream);
  if (const CUresult result = CheckNoCapture(stream)) return result;
  if (const CUresult result = CheckUnsafeCall()) return result;
  if (controls().faulted) return CUDA_ERROR_ILLEGAL_ADDRESS;
  return stream->queue.empty() || IsIgnored(stream) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  auto lock = Lock();
  if (const CUresult result = CheckNoCapture(OwnStream(stream))) return result;
  if (const CUresult result = CheckUnsafeCall()) return result;
  Drain(lock, OwnStream(stream));
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  auto lock = Lock();
  if (const CUresult result = CheckNoCapture()) return result;
  AwaitContext(lock);
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t least,
                             unsigned /*flags*/) {
  const auto lock = Lock();
  Enqueue(stream, [address, least] {
    return std::atomic_ref(*reinterpret_cast<uint32_t*>(Contents(address, 4))) >= least;
  });
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  const auto lock = Lock();
  Enqueue(stream, [marks = event->marks] {
    return std::ranges::all_of(marks, [](auto mark) { return RunUntil(mark.first, mark.second); });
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
  if (!controls().has_context_events) return CUDA_ERROR_NOT_SUPPORTED;
  if (const CUresult result = CheckNoCapture()) return result;
  std::vector<CUstream> streams;
  for (CUstream_st& stream : Streams()) {
    if (stream.context == context) streams.push_back(&stream);
  }
  Record(event, streams);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const auto lock = Lock();
  if (event->captured_in != nullptr)
    return CheckNoCapture(event->captured_in), CUDA_ERROR_CAPTURED_EVENT;
  if (const CUresult result = CheckUnsafeCall()) return result;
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
  const auto reaches = [](const Allocation* end) {
    return OnDevice(end) && Reaches(Current(), *end);
  };
  Require(reaches(target) || reaches(source), "neither end of the copy is of the current context");
  ++controls().copies;
  if (!reaches(target) || !reaches(source)) {
    controls().bytes_through_host += static_cast<int64_t>(size);
  }
  Enqueue(stream, [=] { return CountTowardsFreeze(size), Copy(to, from, size), true; });
  if (target == nullptr || source == nullptr) Drain(lock, OwnStream(stream));  // It is pageable.
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return CopyNow(to, reinterpret_cast<CUdeviceptr>(from), size);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return CopyNow(reinterpret_cast<CUdeviceptr>(to), from, size);
}
