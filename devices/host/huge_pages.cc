#include "devices/host/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>

namespace tensorferry {

std::byte* MapAligned(size_t size, int protection, int flags, int file) {
  const size_t slack = size < kHugePageSize ? 0 : kHugePageSize;
  if (size > SIZE_MAX - slack) return nullptr;
  void* const room = mmap(nullptr, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  const size_t before = slack == 0 ? 0 : -reinterpret_cast<uintptr_t>(room) % slack;
  std::byte* const start = static_cast<std::byte*>(room) + before;
  if (mmap(start, size, protection, flags | MAP_FIXED, file, 0) == MAP_FAILED) {
    munmap(room, size + slack);
    return nullptr;
  }
  if (before > 0) munmap(room, before);
  if (slack > before) munmap(start + size, slack - before);
  return start;
}

}  // namespace tensorferry
