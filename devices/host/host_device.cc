#include "devices/host/host_device.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

#include "devices/host/huge_pages.h"

namespace tensorferry {
namespace {

constexpr size_t kIdleLimit = size_t{512} << 20;

class HostAllocator : public Allocator {
 public:
  void* Allocate(size_t size) override {
    if (size < kHugePageSize) return std::aligned_alloc(64, size);
    void* memory = MapAligned(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    if (memory != nullptr)
      madvise(memory, size, MADV_HUGEPAGE);  // Page faults dominate a first receive.
    return memory;
  }

  void Free(void* memory, size_t size) override {
    if (size < kHugePageSize) {
      std::free(memory);
    } else {
      munmap(memory, size);
    }
  }
};

}  // namespace

Device MakeHostDevice(int index) {
  return {{DeviceType::kCpu, index},
          std::make_shared<MemoryPool>(std::make_unique<HostAllocator>(), kIdleLimit)};
}

}  // namespace tensorferry
