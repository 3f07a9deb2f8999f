#include "devices/host/host_device.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

namespace tensorferry {
namespace {

constexpr size_t kIdleLimit = size_t{512} << 20;
constexpr size_t kHugePage = size_t{2} << 20;

// Page faults dominate a first receive. A huge page needs an aligned address, which Linux chooses
// only from 6.7, and then not for every size. `size` must be a whole number of pages.
void* MapHugePages(size_t size) {
  if (size > SIZE_MAX - kHugePage) return nullptr;
  void* room =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  const size_t before = -reinterpret_cast<uintptr_t>(room) % kHugePage;
  std::byte* memory = static_cast<std::byte*>(room) + before;
  if (before > 0) munmap(room, before);
  munmap(memory + size, kHugePage - before);
  madvise(memory, size, MADV_HUGEPAGE);
  return memory;
}

class HostAllocator : public Allocator {
 public:
  void* Allocate(size_t size) override {
    return size < kHugePage ? std::aligned_alloc(64, size) : MapHugePages(size);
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
