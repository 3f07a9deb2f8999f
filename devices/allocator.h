#pragma once

#include <cstddef>

namespace tensorferry {

// A source of one device's memory. Any thread may call it.
class Allocator {
 public:
  virtual ~Allocator() = default;
  // Null if there is no room.
  virtual void* Allocate(size_t size) = 0;
  virtual void Free(void* memory, size_t size) = 0;
};

}  // namespace tensorferry
