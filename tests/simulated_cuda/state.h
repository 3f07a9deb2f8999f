// A CUDA driver with two GPUs and no hardware. It is stricter than the real one, so that mistakes
// which hardware often forgives always show:
//  - The CPU cannot touch device memory, and a freed address is used again at once.
//  - Queued work runs only when someone insists, so a missing wait gives wrong bytes.
//  - Using a stream or memory outside its own context ends the process.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "tests/simulated_cuda/controls.h"

struct CUctx_st {
  int device = 0;
  bool active = false;
  CUstream default_stream = nullptr;
};

struct CUstream_st {
  CUcontext context = nullptr;
  bool is_urgent = false;  // The library's own streams have the highest priority.
  // Each returns false if it cannot run yet.
  std::deque<std::function<bool()>> queue = {};
  uint64_t finished = 0;
};

namespace tensorferry::simulated {

inline constexpr int kDeviceCount = 2;

struct Allocation {
  enum Kind { kDevice, kStreamOrdered, kImported, kPinned };

  CUdeviceptr start;
  size_t size;
  Kind kind;
  CUcontext context;
  uint64_t id;
  std::byte* contents;  // Where the bytes really are.
  // Of an imported one: the process and the address there.
  int exporter = 0;
  CUdeviceptr exported_at = 0;
};

extern "C" __attribute__((visibility("default"))) Controls tensorferry_simulated_controls;
inline Controls& controls() { return tensorferry_simulated_controls; }

// Guards everything. Hold it for the functions below.
[[nodiscard]] std::unique_lock<std::recursive_mutex> Lock();

// Ends the process unless `rule_kept`.
void Require(bool rule_kept, const char* rule);

CUcontext CurrentOrNull();
CUcontext Current();
// Resolves the default stream's names. The stream must belong to the current context.
CUstream OwnStream(CUstream stream);
CUstream NewStream(CUcontext context);
// Runs every stream to its end. It gives up the lock while one is held back.
void Drain(std::unique_lock<std::recursive_mutex>& lock, CUstream only = nullptr);

void CountTowardsFreeze(size_t bytes);

// Null for pageable memory.
const Allocation* Find(CUdeviceptr address);
// The range must lie within one allocation, or none.
std::byte* Contents(CUdeviceptr address, size_t size);

}  // namespace tensorferry::simulated
