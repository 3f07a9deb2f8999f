#include "devices/host/host_device.h"

#include <sys/mman.h>

#include <cstdlib>

namespace tensorferry {
namespace {

constexpr size_t kIdleLimit = size_t{512} << 20;
constexpr size_t kHugePage = size_t{2} << 20;

class HostAllocator : public Allocator {
 public:
  void* Allocate(size_t size) override {
    if (size < kHugePage) return std::aligned_alloc(64, size);
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    madvise(memory, size, MADV_HUGEPAGE);  // Page faults dominate a first receive.
    return memory;
  }

  void Free(void* memory, size_t size) override {
    if (size < kHugePage) {
      std::free(memory);
    } else {
      munmap(memory, size);
    }
  }
};

}  // namespace

absl::StatusOr<MemoryOwner> AllocateOnHost(size_t size) {
  return std::make_shared<MemoryPool>(std::make_unique<HostAllocator>(), 0)->Allocate(size);
}

Device MakeHostDevice(int index) {
  return {{DeviceType::kCpu, index},
          std::make_shared<MemoryPool>(std::make_unique<HostAllocator>(), kIdleLimit)};
}

}  // namespace tensorferry
