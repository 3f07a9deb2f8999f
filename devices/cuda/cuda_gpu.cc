// Implements Gpu with the CUDA driver API.

#include <array>

#include "absl/strings/ascii.h"

#include "base/text.h"
#include "devices/blocking_ops.h"
#include "devices/cuda/allocator.h"
#include "devices/cuda/checksum_kernel.h"
#include "devices/cuda/ipc.h"
#include "devices/cuda/launcher.h"
#include "devices/host/mapped_memory.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxIdleResults = size_t{256} << 20;
constexpr size_t kMaxIdleStaging = size_t{64} << 20;
// For the pieces that one link prepares ahead, and their tables.
constexpr int kReservedStages = 8;
// On an idle GPU, loading takes a few milliseconds.
constexpr Nanos kMaxWaitForKernels = std::chrono::milliseconds(250);

bool IsDefault(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

// Few sizes, because the driver is slow to allocate.
size_t RoundStaging(size_t size) {
  size_t rounded = 8 << 10;
  while (rounded < size) rounded *= 4;
  return rounded;
}

class CudaGpu : public Gpu {
 public:
  explicit CudaGpu(int index) : index_(index), context_(PrimaryContextOf(index)) {}

  int index() const override { return index_; }

  std::string pci_address() const override {
    std::array<char, 32> text{};
    Cuda().cuDeviceGetPCIBusId(text.data(), text.size() - 1, context_.device());
    return absl::AsciiStrToLower(text.data());
  }

  bool exports_dmabuf() const override {
    int supported = 0;
    Cuda().cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED,
                                context_.device());
    return supported != 0;
  }

  bool is_current() const override {
    CUdevice current = 0;
    return Cuda().cuCtxGetDevice(&current) == CUDA_SUCCESS && current == context_.device();
  }

  absl::StatusOr<GpuScope> MakeCurrent() override {
    auto scope = std::make_unique<CudaScope>(context_.get());
    FERRY_RETURN_IF_ERROR(scope->status());
    return GpuScope([scope = std::move(scope)]() mutable { scope.reset(); });
  }

  GpuScope MakeNoneCurrent() override {
    std::vector<CUcontext> popped;
    for (CUcontext top = nullptr; Cuda().cuCtxGetCurrent(&top) == CUDA_SUCCESS && top != nullptr &&
                                  Cuda().cuCtxPopCurrent(&top) == CUDA_SUCCESS;) {
      popped.insert(popped.begin(), top);
    }
    return GpuScope([popped = std::move(popped)] {
      for (CUcontext context : popped) Cuda().cuCtxPushCurrent(context);
    });
  }

  std::shared_ptr<MemoryPool> memory() override { return results_; }

  absl::StatusOr<MemoryOwner> AllocateFromProgram(size_t size) override {
    return program_allocator_.Allocate(size);
  }

  void AddProgramStreams(std::span<void* const> streams) override { cleanup_.AddStreams(streams); }

  absl::StatusOr<GpuBuffer> AllocateStaging(size_t size, Place place) override {
    if (std::optional<GpuBuffer> idle = TakeIdleStaging(size, place)) return *std::move(idle);
    const bool on_gpu = place == Place::kOnGpu;
    absl::StatusOr<MemoryOwner> block = StagingPool(place).Allocate(RoundStaging(size));
    if (block.ok()) return GpuBuffer{{static_cast<std::byte*>(block->get()), size}, *block};
    return WithContext(absl::StrCat(on_gpu ? "a buffer on" : "pinned memory for", " GPU ", index_),
                       block.status());
  }

  std::optional<GpuBuffer> TakeIdleStaging(size_t size, Place place) override {
    for (size_t rounded = RoundStaging(size); rounded <= std::max(RoundStaging(size), kStageSize);
         rounded *= 4) {
      const MemoryOwner block = StagingPool(place).TakeIdle(rounded);
      if (block != nullptr) return GpuBuffer{{static_cast<std::byte*>(block.get()), size}, block};
    }
    return std::nullopt;
  }

  void ReserveStaging() override {
    if (reserved_staging_.exchange(true)) return;
    std::vector<absl::StatusOr<GpuBuffer>> buffers;
    for (const Place place : {Place::kOnGpu, Place::kPinnedHost}) {
      for (int i = 0; i < kReservedStages; ++i)
        buffers.push_back(AllocateStaging(kStageSize, place));
    }
  }

  absl::StatusOr<GpuBuffer> Allocate(size_t size, Place place) override {
    CudaAllocator& allocator = place == Place::kOnGpu ? on_gpu_ : on_host_;
    void* memory = allocator.Allocate(size);
    if (memory == nullptr) {
      return Error(absl::StatusCode::kResourceExhausted, "cannot allocate ", FormatByteSize(size),
                   place == Place::kOnGpu ? " on GPU " : " of pinned memory for GPU ", index_);
    }
    return GpuBuffer{{static_cast<std::byte*>(memory), size},
                     {memory, [&allocator, size, guard = ForkGuard()](void* unused) {
                        if (!guard.forked()) allocator.Free(unused, size);
                      }}};
  }

  absl::StatusOr<GpuBuffer> AllocateMappable(size_t size) override {
    FERRY_ASSIGN_OR_RETURN(MemoryOwner memory, AllocateMapped(size));
    MemoryOwner pinned = on_host_.Pin(std::exchange(memory, nullptr), size);
    if (pinned == nullptr) return Allocate(size, Place::kPinnedHost);
    return GpuBuffer{{static_cast<std::byte*>(pinned.get()), size}, pinned};
  }

  std::optional<GpuAllocation> AllocationAt(const void* address) const override {
    return CudaAllocationAt(address);
  }

  bool CanUse(const GpuAllocation& allocation) override {
    return !allocation.shareable || allocation.context == context_.get().value_or(nullptr);
  }

  absl::StatusOr<std::shared_ptr<GpuEvent>> RecordEvent(void* handle) override {
    auto* stream = static_cast<CUstream>(handle);
    CUcontext context = nullptr;
    if (IsDefault(stream)) {
      FERRY_ASSIGN_OR_RETURN(context, context_.get());
    } else {
      FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuStreamGetCtx, stream, &context));
    }
    const CudaScope scope(context);
    FERRY_RETURN_IF_ERROR(scope.status());
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuStreamIsCapturing, stream, &capture));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
      return Invalid("its stream is capturing a CUDA graph, which cannot hold a transfer");
    }
    // An event would take the GPU from another process that is using it, such as the reader.
    if (Cuda().cuStreamQuery(stream) == CUDA_SUCCESS) {
      auto passed = std::make_shared<GpuEvent>();
      passed->End(absl::OkStatus());
      return passed;
    }
    CudaEvent recorded;
    FERRY_RETURN_IF_ERROR(recorded.Record(stream));
    return cleanup_.AddWork(queue_.Watch(std::move(recorded)));
  }

  std::shared_ptr<GpuEvent> CopyOut(GpuCopy copy) override {
    return Copy(CudaWorkQueue::kOut, std::move(copy));
  }

  std::shared_ptr<GpuEvent> CopyIn(GpuCopy copy) override {
    return Copy(CudaWorkQueue::kIn, std::move(copy));
  }

  std::shared_ptr<GpuEvent> Compute(const Elementwise& job) override {
    const auto launch = [this, job](CUstream stream, HeldBuffers&) {
      return launcher_.Compute(job, stream);
    };
    return Submit({CudaWorkQueue::kCompute, launch}, /*needs_kernel=*/true);
  }

  std::shared_ptr<GpuEvent> Checksum(Layout bytes, std::shared_ptr<uint64_t> crc) override {
    const auto sum = std::make_shared<const uint64_t*>();
    const auto add = [crc = std::move(crc), sum, size = bytes.size()] {
      *crc = ContinueCrc(*crc, **sum, size);
    };
    auto launch = [this, bytes = std::move(bytes), sum](CUstream stream,
                                                        HeldBuffers& held) -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(*sum, launcher_.Checksum(bytes, bytes.size(), stream, held));
      return absl::OkStatus();
    };
    return Submit({CudaWorkQueue::kCompute, std::move(launch), add}, /*needs_kernel=*/true);
  }

  std::shared_ptr<GpuEvent> BlockChecksums(Layout bytes,
                                           std::vector<uint64_t>& checksums) override {
    const auto sums = std::make_shared<const uint64_t*>();
    const auto finish = [&checksums, sums, size = bytes.size()] {
      const uint64_t of_zeros = ContinueCrc(0, 0, kChecksumBlock);
      checksums.assign(*sums, *sums + size / kChecksumBlock);
      for (uint64_t& checksum : checksums) checksum ^= of_zeros;
      if (const uint64_t rest = size % kChecksumBlock; rest > 0)
        checksums.push_back(ContinueCrc(0, (*sums)[checksums.size()], rest));
    };
    auto launch = [this, bytes = std::move(bytes), sums](CUstream stream,
                                                         HeldBuffers& held) -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(*sums, launcher_.Checksum(bytes, kChecksumBlock, stream, held));
      return absl::OkStatus();
    };
    return Submit({CudaWorkQueue::kCompute, std::move(launch), finish}, /*needs_kernel=*/true);
  }

  std::shared_ptr<GpuEvent> FindChanges(Bytes before, Bytes after, size_t element_size,
                                        size_t max_count, std::optional<Changes>& found) override {
    const auto collect = std::make_shared<CudaLauncher::CollectChanges>();
    const auto launch = [=, this](CUstream stream, HeldBuffers& held) -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(
          *collect, launcher_.FindChanges(before, after, element_size, max_count, stream, held));
      return absl::OkStatus();
    };
    return Submit({CudaWorkQueue::kCompute, launch, [&found, collect] { found = (*collect)(); }},
                  /*needs_kernel=*/true);
  }

  std::shared_ptr<GpuEvent> ApplyChanges(Changes changes, Layout tensor) override {
    auto launch = [this, changes = std::move(changes), tensor = std::move(tensor)](
                      CUstream stream, HeldBuffers& held) {
      return launcher_.ApplyChanges(changes, tensor, stream, held);
    };
    return Submit({CudaWorkQueue::kCompute, std::move(launch)}, /*needs_kernel=*/true);
  }

  std::shared_ptr<GpuEvent> Post(std::function<absl::Status()> task) override {
    return setup_.Post(std::move(task));
  }

  std::shared_ptr<GpuEvent> AfterCleanup() override { return cleanup_.Flush(); }

  void LoadKernels() override {
    if (launcher_.loaded() || asked_to_load_.exchange(true)) return;
    AwaitGpu(*loader_.Post([this] { return Load(); }), {Now() + kMaxWaitForKernels}).IgnoreError();
  }

  bool has_kernels() const override { return launcher_.loaded(); }

  bool in_use() const override {
    unsigned flags = 0;
    int active = 0;
    Cuda().cuDevicePrimaryCtxGetState(context_.device(), &flags, &active);
    return active != 0;
  }

  bool HasStream(void* handle) override {
    auto* stream = static_cast<CUstream>(handle);
    CUcontext context = nullptr;
    return IsDefault(stream) || (Cuda().cuStreamGetCtx(stream, &context) == CUDA_SUCCESS &&
                                 context == context_.get().value_or(nullptr));
  }

  absl::StatusOr<std::shared_ptr<GpuEvent>> CopyOnStream(std::span<const GpuCopy> copies,
                                                         void* handle, MemoryOwner owner) override {
    auto* stream = static_cast<CUstream>(handle);
    const CudaScope scope(context_.get());
    FERRY_RETURN_IF_ERROR(scope.status());
    HeldBuffers held = {std::move(owner)};
    absl::Status status;
    for (const GpuCopy& copy : copies) {
      if (status.ok()) status = QueueOnStream(copy, stream, held);
    }
    CudaEvent recorded;
    if (status.ok()) status = recorded.Record(stream);
    if (status.ok()) return cleanup_.AddWork(queue_.Watch(std::move(recorded), std::move(held)));
    Cuda().cuStreamSynchronize(stream);  // A part of it may have been queued.
    return status;
  }

  absl::StatusOr<GpuExport> Export(const GpuAllocation& allocation) override {
    return ipc_.Export(allocation);
  }

  absl::StatusOr<std::vector<GpuImport>> Import(std::span<const GpuExport> exports) override {
    return ipc_.Import(exports);
  }

 private:
  std::shared_ptr<MemoryPool> MakeStagingPool(Place place) {
    return std::make_shared<MemoryPool>(std::make_unique<CudaAllocator>(context_, cleanup_, place),
                                        kMaxIdleStaging);
  }

  MemoryPool& StagingPool(Place place) {
    return place == Place::kOnGpu ? *gpu_staging_ : *host_staging_;
  }

  absl::Status Load() {
    const CudaScope scope(context_.get());
    return scope.status().ok() ? launcher_.Load() : scope.status();
  }

  // Work that waits for the kernels to load holds up no other.
  std::shared_ptr<GpuEvent> Submit(CudaWorkQueue::Work work, bool needs_kernel) {
    auto event = std::make_shared<GpuEvent>();
    if (!needs_kernel || launcher_.loaded()) return queue_.Submit(std::move(work), event), event;
    return loader_.Post([this, work = std::move(work), event]() mutable {
      FERRY_RETURN_IF_ERROR(Load());
      queue_.Submit(std::move(work), event);
      return AwaitGpu(*event, {}).status();
    });
  }

  std::shared_ptr<GpuEvent> Copy(CudaWorkQueue::Stream direction, GpuCopy copy) {
    const bool needs_kernel = CudaLauncher::NeedsKernel(copy);
    auto queue = [this, copy = std::move(copy)](CUstream stream,
                                                HeldBuffers& held) -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(CUstream uploads, queue_.GetStream(CudaWorkQueue::kTables));
      return launcher_.Copy(copy, stream, uploads, held);
    };
    return Submit({direction, std::move(queue)}, needs_kernel);
  }

  absl::Status QueueOnStream(const GpuCopy& copy, CUstream stream, HeldBuffers& held) {
    const bool needs_kernel = CudaLauncher::NeedsKernel(copy);
    if (needs_kernel) FERRY_RETURN_IF_ERROR(launcher_.Load());
    const std::optional<GpuAllocation> target = AllocationAt(HostPointer(copy.to.parts()[0].base));
    // Without peer access, the driver's copies pass through the host and kernels cannot.
    const bool reaches = !target || EnablePeerAccess(context_, target->gpu).ok();
    return needs_kernel && !reaches ? launcher_.CopyThroughBuffer(copy, stream, held)
                                    : launcher_.Copy(copy, stream, stream, held);
  }

  const int index_;
  PrimaryContext& context_;
  // Each is a thread, so that a call which waits for the GPU holds up only those of its kind.
  CudaWorkQueue queue_{context_};
  TaskThread setup_{"ferry-gpu-setup"};
  TaskThread loader_{"ferry-gpu-load"};
  CudaCleanup cleanup_{context_};

  const std::shared_ptr<MemoryPool> results_ = std::make_shared<MemoryPool>(
      std::make_unique<CudaResultAllocator>(context_, cleanup_), kMaxIdleResults);
  const std::shared_ptr<MemoryPool> gpu_staging_ = MakeStagingPool(Place::kOnGpu);
  const std::shared_ptr<MemoryPool> host_staging_ = MakeStagingPool(Place::kPinnedHost);
  CudaAllocator on_gpu_{context_, cleanup_, Place::kOnGpu};
  CudaAllocator on_host_{context_, cleanup_, Place::kPinnedHost};
  CudaProgramAllocator program_allocator_{index_, cleanup_};
  CudaLauncher launcher_{*this};
  std::atomic<bool> asked_to_load_ = false;
  std::atomic<bool> reserved_staging_ = false;
  CudaIpc ipc_{index_, cleanup_};
};

absl::StatusOr<std::vector<Gpu*>> Discover() {
  FERRY_RETURN_IF_ERROR(OpenCudaDriver());
  int count = 0;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuDeviceGetCount, &count));
  if (count == 0) return absl::NotFoundError("the CUDA driver finds no device");
  std::vector<Gpu*> gpus;
  gpus.reserve(count);
  for (int index = 0; index < count; ++index) gpus.push_back(new CudaGpu(index));
  return gpus;
}

}  // namespace

const absl::StatusOr<std::vector<Gpu*>>& DiscoverGpus() {
  using Result = absl::StatusOr<std::vector<Gpu*>>;
  static const auto* const kGpus = new Result(Discover());
  static const ForkGuard kDiscoveredIn;
  static const auto* const kForked = new Result(
      absl::FailedPreconditionError("this process was forked after its parent had started CUDA"));
  return kGpus->ok() && kDiscoveredIn.forked() ? *kForked : *kGpus;
}

}  // namespace tensorferry
