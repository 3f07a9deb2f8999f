// What the rest of the library needs of a GPU.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/ownership.h"
#include "devices/layout.h"
#include "devices/memory_pool.h"
#include "tensor/changes.h"
#include "tensor/elements.h"
#include "tensor/strided.h"

namespace tensorferry {

// The end of some work for a GPU. Any thread may poll it, and polling calls no driver.
class GpuEvent {
 public:
  // Returns nullopt until the work has ended, and then its outcome.
  std::optional<absl::Status> Poll() const {
    return ended_.load(std::memory_order_acquire) ? std::optional(outcome_) : std::nullopt;
  }
  void End(absl::Status outcome) {
    outcome_ = std::move(outcome);
    ended_.store(true, std::memory_order_release);
  }

 private:
  absl::Status outcome_;
  std::atomic<bool> ended_ = false;
};

using GpuEvents = std::vector<std::shared_ptr<GpuEvent>>;

// What the driver says about the allocation that holds an address. Virtual memory, such as
// PyTorch's expandable segments, maps several end to end within one reservation of addresses.
struct GpuAllocation {
  bool Covers(Bytes bytes) const {
    return range.data() <= bytes.data() && bytes.data() + bytes.size() <= end();
  }
  std::byte* end() const { return range.data() + range.size(); }

  MutableBytes range;
  MutableBytes reservation;
  int gpu = 0;
  const void* context = nullptr;
  uint64_t id = 0;  // Never used again, unlike the address.
  // Whether another process or a network card may be given it. Managed, stream-ordered and virtual
  // memory may not.
  bool shareable = false;
  bool exports_descriptor = false;  // Virtual memory that another process can map all the same.
  bool managed = false;             // The host and every GPU can use it.
};

// Memory of the library's own, which stays valid while `owner` lives.
struct GpuBuffer {
  MutableBytes bytes;
  MemoryOwner owner;
};

// A copy between memory that one GPU can reach: its own, imported memory and pinned host memory.
struct GpuCopy {
  Layout from;
  Layout to;
  // If these differ, both are common floats, and the copy casts.
  DType from_dtype = DType::kUInt8;
  DType to_dtype = DType::kUInt8;
};

// Lets a process on this host import an allocation. It travels as it is.
struct GpuExport {
  uint64_t process;
  uint64_t id;
  uint64_t start;
  uint64_t size;
  uint64_t reservation_start;
  uint64_t reservation_size;  // 0 unless it is virtual memory.
  std::array<std::byte, 64> handle;
};

// An imported allocation, which stays mapped while `owner` lives.
struct GpuImport {
  int64_t distance = 0;  // From the exporter's addresses to ours.
  MemoryOwner owner;
};

// Restores the thread's earlier choice of GPU. Destroy it on the thread that made it.
using GpuScope = Guard<struct GpuScopeTag>;

// One GPU. It lives as long as the process, and any thread may call it. It takes no GPU memory
// before its first use.
class Gpu {
 public:
  enum class Place { kOnGpu, kPinnedHost };
  // Large enough to hide the cost of queueing a copy, small enough to pipeline.
  static constexpr size_t kStageSize = 2 << 20;
  // A copy of more runs is a kernel, which needs its tables and a free multiprocessor.
  static constexpr size_t kMaxPlainRuns = 4;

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

  // These never wait for the GPU, and so may be called under the engine lock. Those that return an
  // event leave the driver's calls to threads of this GPU.

  virtual bool has_kernels() const = 0;  // Whether they have been loaded.
  // The allocation may be on any GPU. Returns nullopt for host memory.
  virtual std::optional<GpuAllocation> AllocationAt(const void* address) const = 0;
  // Those that hold `extent`, in order. Empty unless they cover all of it.
  std::vector<GpuAllocation> AllocationsOf(Bytes extent) const;
  // The allocation must be shareable, or export a descriptor.
  virtual absl::StatusOr<GpuExport> Export(const GpuAllocation& allocation) = 0;

  // Each queues a copy, which must keep its memory until the event. The two directions overlap.
  virtual std::shared_ptr<GpuEvent> CopyOut(GpuCopy copy) = 0;
  virtual std::shared_ptr<GpuEvent> CopyIn(GpuCopy copy) = 0;
  // Queues a sum or a cast of memory on this GPU.
  virtual std::shared_ptr<GpuEvent> Compute(const Elementwise& job) = 0;
  // Continues `*crc` as Crc64 does, by the time of the event.
  virtual std::shared_ptr<GpuEvent> Checksum(Layout bytes, std::shared_ptr<uint64_t> crc) = 0;
  // These three do what their namesakes in tensor/ do, for memory on this GPU. Results are there by
  // the time of the event. FindChanges takes elements that are aligned, and at least one.
  virtual std::shared_ptr<GpuEvent> BlockChecksums(Layout bytes,
                                                   std::vector<uint64_t>& checksums) = 0;
  virtual std::shared_ptr<GpuEvent> FindChanges(Bytes before, Bytes after, size_t element_size,
                                                size_t max_count,
                                                std::optional<Changes>& found) = 0;
  virtual std::shared_ptr<GpuEvent> ApplyChanges(Changes changes, Layout tensor) = 0;

  // As AllocateStaging, if the pool has such a buffer.
  virtual std::optional<GpuBuffer> TakeIdleStaging(size_t size, Place place) = 0;
  // Runs a task that allocates or imports, after those that were posted before it.
  virtual std::shared_ptr<GpuEvent> Post(std::function<absl::Status()> task) = 0;
  // Passes once the buffers and imports that have been dropped so far are freed and unmapped.
  virtual std::shared_ptr<GpuEvent> AfterCleanup() = 0;

  // The rest can wait for the GPU.

  // Loads the kernels now, since that cannot happen once the program has launched one which waits
  // for a transfer. If it does not happen soon, it is left to finish by itself.
  virtual void LoadKernels() = 0;
  // Likewise fills the staging pools for one peer, so that serving it need not allocate.
  virtual void ReserveStaging() = 0;
  // Whether this process has a primary context on the GPU.
  virtual bool in_use() const = 0;
  // False for memory of another context than the primary one, which our streams do not share.
  virtual bool CanUse(const GpuAllocation& allocation) = 0;

  // The pool for tensors that callers get. A freed block is reused only after the GPU has finished
  // the work that was queued by then.
  virtual std::shared_ptr<MemoryPool> memory() = 0;
  // The same from `program_allocator`; null if there is none. Only the work on the default stream
  // and the program's streams is waited for, so add those before the program gets such memory.
  virtual absl::StatusOr<MemoryOwner> AllocateFromProgram(size_t size) = 0;
  // They must never be destroyed.
  virtual void AddProgramStreams(std::span<void* const> streams) = 0;
  // A pooled buffer for our own copies. Keep it until the work that uses it has ended.
  virtual absl::StatusOr<GpuBuffer> AllocateStaging(size_t size, Place place) = 0;
  // A buffer of exactly that size, which is freed rather than pooled.
  virtual absl::StatusOr<GpuBuffer> Allocate(size_t size, Place place) = 0;
  // Likewise pinned host memory, from AllocateMapped if the driver can pin that.
  virtual absl::StatusOr<GpuBuffer> AllocateMappable(size_t size) = 0;
  // Maps allocations, so that those which adjoin in their exporter adjoin here too. ALREADY_EXISTS
  // means that an older mapping is still in the way: try again later. UNIMPLEMENTED means that only
  // virtual memory is out of reach.
  virtual absl::StatusOr<std::vector<GpuImport>> Import(std::span<const GpuExport> exports) = 0;

  // Records an event on a caller's stream. Null is this GPU's default stream.
  virtual absl::StatusOr<std::shared_ptr<GpuEvent>> RecordEvent(void* stream) = 0;
  virtual bool HasStream(void* stream) = 0;  // Whether a caller's stream is on this GPU.
  // Queues copies of this GPU's memory on a caller's stream of it, so that the caller's later work
  // follows them. Each goes to one device, which may be another GPU. `held` outlives them.
  virtual absl::StatusOr<std::shared_ptr<GpuEvent>> CopyOnStream(std::span<const GpuCopy> copies,
                                                                 void* stream,
                                                                 MemoryOwner held) = 0;
};

// An allocator that the program already has, such as PyTorch's, for results that it gets as its own
// tensors. It is called with the GPU current, and `stream` is one that nothing else uses. Null
// declines.
using ProgramAllocator = absl::StatusOr<MemoryOwner> (*)(int gpu, void* stream, size_t size);
inline std::atomic<ProgramAllocator> program_allocator = nullptr;

// Every GPU that this process may use, or why there is none.
const absl::StatusOr<std::vector<Gpu*>>& DiscoverGpus();

}  // namespace tensorferry
