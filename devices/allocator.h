#pragma once

#include <cstddef>
#include <functional>

namespace tensorferry {

// A source of one device's memory. Any thread may call it.
class Allocator {
 public:
  virtual ~Allocator() = default;
  // Null if there is no room.
  virtual void* Allocate(size_t size) = 0;
  virtual void Free(void* memory, size_t size) = 0;

  // Calls `release` once the device has finished the work that it has been given so far.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): an override keeps it.
  virtual void AfterUse(std::function<void()> release) { release(); }
  // Makes those of these calls that are due. Returns whether none is left.
  virtual bool Collect() { return true; }
};

}  // namespace tensorferry
