// Implements Gpu with the CUDA driver API.

#include <array>

#include "absl/strings/ascii.h"

#include "base/text.h"
#include "devices/cuda/allocator.h"
#include "devices/cuda/copier.h"
#include "devices/cuda/elementwise_launcher.h"
#include "devices/cuda/ipc.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxIdleResults = size_t{512} << 20;
constexpr size_t kMaxIdleStaging = size_t{64} << 20;

bool IsDefault(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

std::shared_ptr<MemoryPool> MakeStagingPool(PrimaryContext& context, Gpu::Place place) {
  return std::make_shared<MemoryPool>(std::make_unique<CudaAllocator>(context, place),
                                      kMaxIdleStaging);
}

class CudaGpu : public Gpu {
 public:
  CudaGpu(int index, CUdevice device) : index_(index), context_(device) {}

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

  absl::StatusOr<GpuBuffer> AllocateStaging(size_t size, Place place) override {
    size_t rounded = 8 << 10;  // Few sizes, because the driver is slow to allocate.
    while (rounded < size) rounded *= 4;
    const bool on_gpu = place == Place::kOnGpu;
    absl::StatusOr<MemoryOwner> block = (on_gpu ? gpu_staging_ : host_staging_)->Allocate(rounded);
    if (block.ok()) return GpuBuffer{{static_cast<std::byte*>(block->get()), size}, *block};
    return WithContext(absl::StrCat(on_gpu ? "a buffer on" : "pinned memory for", " GPU ", index_),
                       block.status());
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
    return CudaEvent::OnStream(context, stream);
  }

  absl::StatusOr<std::shared_ptr<GpuEvent>> Pack(std::span<const Slice> from,
                                                 std::byte* to) override {
    return packer_.Copy(from, to);
  }

  absl::StatusOr<std::shared_ptr<GpuEvent>> Unpack(const std::byte* from,
                                                   std::span<const Slice> to) override {
    return unpacker_.Copy(to, const_cast<std::byte*>(from));
  }

  absl::StatusOr<std::shared_ptr<GpuEvent>> Compute(const Elementwise& job) override {
    return elementwise_.Compute(job);
  }

  bool HasStream(void* handle) override {
    auto* stream = static_cast<CUstream>(handle);
    CUcontext context = nullptr;
    return IsDefault(stream) || (Cuda().cuStreamGetCtx(stream, &context) == CUDA_SUCCESS &&
                                 context == context_.get().value_or(nullptr));
  }
  absl::StatusOr<std::shared_ptr<GpuEvent>> CopyOnStream(std::span<const GpuCopy> copies,
                                                         void* stream) override {
    return stream_copier_.Copy(copies, static_cast<CUstream>(stream));
  }

  absl::StatusOr<std::string> Export(const GpuAllocation& allocation) override {
    return ipc_.Export(allocation);
  }

  absl::StatusOr<GpuBuffer> Import(std::string_view key, uint64_t address, uint64_t size) override {
    return ipc_.Import(key, address, size);
  }

 private:
  const int index_;
  PrimaryContext context_;
  const std::shared_ptr<MemoryPool> results_ = std::make_shared<MemoryPool>(
      std::make_unique<CudaResultAllocator>(context_), kMaxIdleResults);
  const std::shared_ptr<MemoryPool> gpu_staging_ = MakeStagingPool(context_, Place::kOnGpu);
  const std::shared_ptr<MemoryPool> host_staging_ = MakeStagingPool(context_, Place::kPinnedHost);
  CudaCopier packer_{*this, context_, CudaCopier::Direction::kPack};
  CudaCopier unpacker_{*this, context_, CudaCopier::Direction::kUnpack};
  CudaElementwiseLauncher elementwise_{context_};
  CudaStreamCopier stream_copier_{*this, context_};
  CudaAllocator on_gpu_{context_, Place::kOnGpu};
  CudaAllocator on_host_{context_, Place::kPinnedHost};
  CudaIpc ipc_{context_};
};

absl::StatusOr<std::vector<Gpu*>> Discover() {
  FERRY_RETURN_IF_ERROR(OpenCudaDriver());
  int count = 0;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuDeviceGetCount, &count));
  if (count == 0) return absl::NotFoundError("the CUDA driver finds no device");
  std::vector<Gpu*> gpus;
  for (int index = 0; index < count; ++index) {
    CUdevice device = 0;
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuDeviceGet, &device, index));
    gpus.push_back(new CudaGpu(index, device));
  }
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
