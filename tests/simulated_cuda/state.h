// A CUDA driver with two GPUs and no hardware. It is stricter than the real one, so that mistakes
// which hardware often forgives always show:
//  - The CPU cannot touch device memory, and a freed address is used again at once.
//  - Queued work runs only when someone insists, so a missing wait gives wrong bytes.
//  - Using a stream or memory outside its own context ends the process.
//  - Freeing, unmapping and loading wait for the GPU's work, and hold up other threads meanwhile.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "tests/simulated_cuda/controls.h"

struct CUctx_st {
  int device = 0;
  bool active = false;
  CUstream default_stream = nullptr;
  bool reaches_other = false;  // It has peer access to the other GPU.
};

struct CUstream_st {
  CUcontext context = nullptr;
  bool is_urgent = false;  // The library's own streams have the highest priority.
  // Each returns false if it cannot run yet. The numbers give the order of all streams' work.
  std::deque<std::pair<uint64_t, std::function<bool()>>> queue = {};
  uint64_t finished = 0;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id capturer = {};
};

namespace tensorferry::simulated {

inline constexpr int kDeviceCount = 2;

// What cuMemCreate makes.
struct PhysicalMemory {
  ~PhysicalMemory();

  int file;
  size_t size;
  int device;
  bool exportable;
  bool imported;
};

struct Allocation {
  enum Kind { kDevice, kStreamOrdered, kImported, kPinned, kVirtual };

  CUdeviceptr start;
  size_t size;
  Kind kind;
  CUcontext context;
  uint64_t id;
  std::byte* contents;  // Where the bytes really are.
  // Of an imported one: the process and the address there.
  int exporter = 0;
  CUdeviceptr exported_at = 0;
  // Of a virtual one.
  CUdeviceptr reservation = 0;
  size_t reservation_size = 0;
  std::shared_ptr<PhysicalMemory> physical = nullptr;
  unsigned accessible = 0;  // A bit for each GPU.
};

extern "C" __attribute__((visibility("default"))) Controls tensorferry_simulated_controls;
inline Controls& controls() { return tensorferry_simulated_controls; }

// Guards everything. Hold it for the functions below. Lock also waits for a call that holds the
// driver up.
using Held = std::unique_lock<std::recursive_mutex>;
[[nodiscard]] Held Lock();
[[nodiscard]] Held LockForQuery();
void HoldDriverUp(bool holds);

// Ends the process unless `rule_kept`.
void Require(bool rule_kept, const char* rule);

CUcontext CurrentOrNull();
CUcontext Current();
// Resolves the default stream's names. The stream must belong to the current context.
CUstream OwnStream(CUstream stream);
CUstream NewStream(CUcontext context);
std::list<CUstream_st>& Streams();
// Unless the stream is capturing.
void Enqueue(CUstream stream, std::function<bool()> work);
// Runs the stream to its end. It gives up the lock while that is held back.
void Drain(Held& lock, CUstream stream);
// The same for all of the current context's streams, as the driver does by itself in some calls.
void DrainContext(Held& lock);

// These spoil the captures that they conflict with, and return the error if there was one.
CUresult CheckUnsafeCall();  // Such as allocating, which a thread in the relaxed mode may do.
CUresult CheckNoCapture(CUstream only = nullptr);

void CountTowardsFreeze(size_t bytes);

std::map<CUdeviceptr, Allocation>& Allocations();
CUdeviceptr TakeAddress(size_t size);
uint64_t NextBufferId();
// Null for pageable memory.
const Allocation* Find(CUdeviceptr address);
// Whether the context's kernels can use it.
bool Reaches(CUcontext context, const Allocation& allocation);
// The range must lie within one allocation, or none.
std::byte* Contents(CUdeviceptr address, size_t size);

}  // namespace tensorferry::simulated
