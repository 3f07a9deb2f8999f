// What the rest of the library needs of a GPU.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "base/ownership.h"
#include "devices/memory_pool.h"
#include "tensor/elements.h"
#include "tensor/strided.h"

namespace tensorferry {

// A point in a stream of GPU work, like a CUDA event. Any thread may poll it.
class GpuEvent {
 public:
  virtual ~GpuEvent() = default;
  // Returns nullopt until the work before it has ended, and then its outcome. Never blocks.
  virtual std::optional<absl::Status> Poll() = 0;
};

using GpuEvents = std::vector<std::shared_ptr<GpuEvent>>;

// A range of a tensor's bytes in row-major order.
struct Slice {
  // The contiguous bytes from `done` bytes into the slice to the end of their run.
  MutableBytes RunAt(uint64_t done) const {
    const MutableBytes run = tensor->RunAt(offset + done);
    return {run.data() + shift, run.size()};
  }

  const StridedBytes* tensor;
  uint64_t offset;
  uint64_t length;
  int64_t shift = 0;  // Moves the whole tensor by this many bytes.
};

// What the driver says about the allocation that holds an address.
struct GpuAllocation {
  MutableBytes range;
  int gpu = 0;
  const void* context = nullptr;
  uint64_t id = 0;  // Never used again, unlike the address.
  // Whether another process or a network card may be given it. Managed, stream-ordered and virtual
  // memory may not.
  bool shareable = false;
  bool managed = false;  // The host and every GPU can use it.
};

// Memory of the library's own, which stays valid while `owner` lives.
struct GpuBuffer {
  MutableBytes bytes;
  MemoryOwner owner;
};

// Copies a tensor on a GPU to adjacent bytes, on any GPU or in pinned host memory.
struct GpuCopy {
  StridedBytes from;
  DType from_dtype;
  std::byte* to;
  DType to_dtype;  // If it is another, both have arithmetic.
};

// Restores the thread's earlier choice of GPU. Destroy it on the thread that made it.
using GpuScope = Guard<struct GpuScopeTag>;

// One GPU. It lives as long as the process, and any thread may call it. It takes no GPU memory
// before its first use. Copies and kernels are only queued, and return an event to poll. But a call
// can wait for the GPU if it allocates memory (queueing may too), maps a peer's memory, is the
// first to use a kernel, or fails with part of its work queued.
class Gpu {
 public:
  enum class Place { kOnGpu, kPinnedHost };
  // Large enough to hide the cost of queueing a copy, small enough to pipeline.
  static constexpr size_t kStageSize = 2 << 20;

  virtual ~Gpu() = default;

  virtual int index() const = 0;
  virtual std::string pci_address() const = 0;
  virtual bool exports_dmabuf() const = 0;
  // Whether the calling thread's current CUDA context is on this GPU.
  virtual bool is_current() const = 0;
  // For calls into other libraries: while the result lives, the calling thread's current GPU is
  // this one, or none.
  virtual absl::StatusOr<GpuScope> MakeCurrent() = 0;
  virtual GpuScope MakeNoneCurrent() = 0;

  // The pool for tensors that callers get. A freed block is reused only after the GPU has finished
  // the work that was queued by then.
  virtual std::shared_ptr<MemoryPool> memory() = 0;
  // A pooled buffer for our own copies. Keep it until the work that uses it has ended.
  virtual absl::StatusOr<GpuBuffer> AllocateStaging(size_t size, Place place) = 0;
  // A buffer of exactly that size, which is freed rather than pooled.
  virtual absl::StatusOr<GpuBuffer> Allocate(size_t size, Place place) = 0;

  // The allocation may be on any GPU. Returns nullopt for host memory.
  virtual std::optional<GpuAllocation> AllocationAt(const void* address) const = 0;

  // False for memory of another context than the primary one, which our streams do not share.
  virtual bool CanUse(const GpuAllocation& allocation) = 0;

  // Records an event on a caller's stream. Null is this GPU's default stream.
  virtual absl::StatusOr<std::shared_ptr<GpuEvent>> RecordEvent(void* stream) = 0;

  // These queue a copy between slices on this GPU and adjacent bytes in a staging buffer or an
  // imported one. After an error nothing is queued.
  virtual absl::StatusOr<std::shared_ptr<GpuEvent>> Pack(std::span<const Slice> from,
                                                         std::byte* to) = 0;
  virtual absl::StatusOr<std::shared_ptr<GpuEvent>> Unpack(const std::byte* from,
                                                           std::span<const Slice> to) = 0;

  virtual bool HasStream(void* stream) = 0;  // Whether a caller's stream is on this GPU.
  // Queues the copies on a caller's stream of this GPU, so that the caller's later work follows
  // them. Keep the event until it has passed.
  virtual absl::StatusOr<std::shared_ptr<GpuEvent>> CopyOnStream(std::span<const GpuCopy> copies,
                                                                 void* stream) = 0;
  // Queues a sum or a cast of memory on this GPU.
  virtual absl::StatusOr<std::shared_ptr<GpuEvent>> Compute(const Elementwise& job) = 0;

  // A key with which a process on this host can import a shareable allocation.
  virtual absl::StatusOr<std::string> Export(const GpuAllocation& allocation) = 0;
  // Maps exported memory. `address` is the exporter's. ALREADY_EXISTS means that an older mapping
  // is still in the way: try again later.
  virtual absl::StatusOr<GpuBuffer> Import(std::string_view key, uint64_t address,
                                           uint64_t size) = 0;
};

// Every GPU that this process may use, or why there is none.
const absl::StatusOr<std::vector<Gpu*>>& DiscoverGpus();

}  // namespace tensorferry
