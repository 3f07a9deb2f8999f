// Runs the kernels' own code, one thread after another.

#include <string>
#include <string_view>

#include "devices/cuda/elementwise_kernel.h"
#include "devices/cuda/pack_kernel.h"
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
      Require(holds(recent_) && recent_->context == context_ &&
                  recent_->kind <= Allocation::kStreamOrdered,
              "a kernel touched memory that is not its own GPU's");
    }
    return *reinterpret_cast<Word*>(recent_->contents + (address - recent_->start));
  }

 private:
  CUcontext context_;
  const Allocation* recent_ = nullptr;  // The kernel goes back and forth between two.
  const Allocation* other_ = nullptr;
};

}  // namespace
}  // namespace tensorferry::simulated

using namespace tensorferry;
using namespace tensorferry::simulated;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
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
  if (function->name == kElementwiseKernelName) {
    OwnStream(stream)->queue.emplace_back([=, job = *static_cast<Elementwise*>(arguments[0])] {
      CheckedMemory memory(function->context);
      const uint64_t all = uint64_t{blocks} * threads;
      for (uint64_t thread = 0; thread < all; ++thread) ComputeShare(job, thread, all, memory);
      return true;
    });
    return CUDA_SUCCESS;
  }
  const auto tiles = *static_cast<CUdeviceptr*>(arguments[0]);
  const auto axes = *static_cast<CUdeviceptr*>(arguments[1]);
  const bool unpack = *static_cast<uint32_t*>(arguments[2]) != 0;
  OwnStream(stream)->queue.emplace_back([=] {
    CheckedMemory memory(function->context);
    const std::byte* table = Contents(tiles, axes - tiles);
    for (unsigned block = 0; block < blocks; ++block) {
      const auto& tile = memory.At<PackTile>(tiles + block * sizeof(PackTile));
      CountTowardsFreeze(tile.length);
      for (unsigned thread = 0; thread < threads && thread < tile.length; ++thread) {
        MoveTile(tile, reinterpret_cast<const StridedAxis*>(table + (axes - tiles)), unpack, thread,
                 threads, memory);
      }
    }
    return true;
  });
  return CUDA_SUCCESS;
}
