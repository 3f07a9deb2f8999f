// Runs the kernels' own code, one thread after another.

#include <string>
#include <string_view>

#include "devices/cuda/change_kernels.h"
#include "devices/cuda/checksum_kernel.h"
#include "devices/cuda/copy_kernel.h"
#include "devices/cuda/elementwise_kernel.h"
#include "tests/simulated_cuda/state.h"

struct CUmod_st {
  CUcontext context;
  std::string_view ptx;
};

struct CUfunc_st {
  CUcontext context;
  std::string name;
};

namespace tensorferry::simulated {
namespace {

class CheckedMemory {
 public:
  explicit CheckedMemory(CUcontext context) : context_(context) {}
  ~CheckedMemory() { controls().bytes_through_host += bytes_through_host_; }
  CheckedMemory(const CheckedMemory&) = delete;
  CheckedMemory& operator=(const CheckedMemory&) = delete;

  template <typename Word>
  Word& At(uint64_t address) {
    Require(address % alignof(Word) == 0, "a kernel made a misaligned access");
    const auto holds = [&](const Allocation* allocation) {
      return allocation != nullptr && address >= allocation->start &&
             address - allocation->start + sizeof(Word) <= allocation->size;
    };
    std::swap(recent_, other_);
    if (!holds(recent_)) {
      recent_ = Find(address);
      Require(holds(recent_) && Reaches(context_, *recent_),
              "a kernel touched memory that its GPU cannot reach");
    }
    if (recent_->kind == Allocation::kPinned) bytes_through_host_ += sizeof(Word);
    return *reinterpret_cast<Word*>(recent_->contents + (address - recent_->start));
  }

  void AtomicXor(uint64_t address, uint64_t bits) { At<uint64_t>(address) ^= bits; }
  uint32_t AtomicAdd(uint64_t address, uint32_t count) {
    return (At<uint32_t>(address) += count) - count;
  }

  // Kernels follow these pointers by themselves.
  LayoutTables OnHost(LayoutTables tables) {
    auto* parts = &At<LayoutPart>(reinterpret_cast<uint64_t>(tables.parts));
    const auto moved = [&]<typename T>(const T* table) {
      return reinterpret_cast<const T*>(
          reinterpret_cast<const char*>(parts) +
          (reinterpret_cast<const char*>(table) - reinterpret_cast<const char*>(tables.parts)));
    };
    return {parts, moved(tables.axes), moved(tables.blocks), tables.part_count};
  }

 private:
  CUcontext context_;
  int64_t bytes_through_host_ = 0;
  const Allocation* recent_ = nullptr;  // The kernel goes back and forth between two.
  const Allocation* other_ = nullptr;
};

using Kernel = std::function<void(CheckedMemory& memory, uint64_t threads)>;

Kernel Bind(std::string_view name, const void* argument) {
  if (name == kElementwiseKernelName) {
    return [job = *static_cast<const Elementwise*>(argument)](auto& memory, uint64_t threads) {
      for (uint64_t thread = 0; thread < threads; ++thread)
        ComputeShare(job, thread, threads, memory);
    };
  }
  if (name == kChecksumKernelName) {
    return [job = *static_cast<const ChecksumArguments*>(argument)](CheckedMemory& memory,
                                                                    uint64_t threads) mutable {
      job.bytes = memory.OnHost(job.bytes);
      for (uint64_t thread = 0; thread < threads; ++thread) AddChecksumTerm(job, thread, memory);
    };
  }
  if (name == kFindChangesKernelName) {
    return [job = *static_cast<const FindChangesArguments*>(argument)](CheckedMemory& memory,
                                                                       uint64_t threads) {
      // Backwards, since a GPU's threads take their places in the list in any order.
      while (threads-- > 0) FindChangesInTile(job, threads, memory);
    };
  }
  if (name == kApplyChangesKernelName) {
    return [job = *static_cast<const ApplyChangesArguments*>(argument)](CheckedMemory& memory,
                                                                        uint64_t threads) mutable {
      job.tensor = memory.OnHost(job.tensor);
      for (uint64_t thread = 0; thread < threads; ++thread) ApplyChange(job, thread, memory);
    };
  }
  return [job = *static_cast<const CopyArguments*>(argument), casts = name == kCastKernelName](
             CheckedMemory& memory, uint64_t threads) mutable {
    job.from = memory.OnHost(job.from);
    job.to = memory.OnHost(job.to);
    for (uint64_t thread = 0; thread < threads; ++thread) {
      if (thread % kLanes == 0) CountTowardsFreeze(kTileBytes);
      casts ? CastTile(job, thread / kLanes, thread % kLanes, memory)
            : CopyTile(job, thread / kLanes, thread % kLanes, memory);
    }
  };
}

}  // namespace
}  // namespace tensorferry::simulated

using namespace tensorferry;
using namespace tensorferry::simulated;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  auto lock = Lock();
  if (std::string_view(static_cast<const char*>(image)).find(".version") ==
      std::string_view::npos) {
    return CUDA_ERROR_NO_BINARY_FOR_GPU;  // It takes only PTX.
  }
  if (controls().loading_waits) DrainContext(lock);
  return *module = new CUmod_st{Current(), static_cast<const char*>(image)}, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (module->ptx.find(std::string(".entry ") + name + "(") == std::string_view::npos) {
    return CUDA_ERROR_NOT_FOUND;
  }
  return *function = new CUfunc_st{module->context, name}, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned /*blocks_y*/,
                        unsigned /*blocks_z*/, unsigned threads, unsigned /*threads_y*/,
                        unsigned /*threads_z*/, unsigned /*shared_bytes*/, CUstream stream,
                        void** arguments, void** /*extra*/) {
  const auto lock = Lock();
  Require(function->context == Current(), "the kernel is not of the current context");
  ++controls().kernels;
  Enqueue(stream, [=, kernel = Bind(function->name, arguments[0])] {
    CheckedMemory memory(function->context);
    return kernel(memory, uint64_t{blocks} * threads), true;
  });
  return CUDA_SUCCESS;
}
