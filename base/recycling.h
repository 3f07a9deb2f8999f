// Every transfer makes and drops the same few objects. Keeping their memory with the thread spares
// it most of its calls to malloc and free.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <new>
#include <utility>

#include "absl/base/config.h"

namespace tensorferry {

// This thread's unused blocks of one size.
template <size_t kSize>
class SpareBlocks {
 public:
  static void* Take() {
    if (Block* block = spares_.first) [[likely]] {
      spares_ = {block->next, spares_.room + 1};
      return block;
    }
    [[maybe_unused]] static thread_local const Keeper keeper;
    return ::operator new(kSize);
  }

  static void Give(void* memory) {
    if (spares_.room == 0) [[unlikely]]
      return ::operator delete(memory);
    spares_ = {new (memory) Block{spares_.first}, spares_.room - 1};
  }

 private:
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  static constexpr size_t kMost = 0;  // It must see each block freed.
#else
  static constexpr size_t kMost = 128;
#endif

  struct Block {
    Block* next;
  };
  static_assert(kSize >= sizeof(Block));

  struct Spares {
    Block* first;
    size_t room;  // None before the thread's first Take, and after its end.
  };

  struct Keeper {
    Keeper() { spares_.room = kMost; }
    ~Keeper() {
      for (Block* block = std::exchange(spares_, {}).first; block != nullptr;)
        ::operator delete(std::exchange(block, block->next));
    }
  };

  static constinit inline thread_local Spares spares_{};
};

template <typename T>
struct RecyclingAllocator {
  using value_type = T;

  RecyclingAllocator() = default;
  template <typename Other>
  RecyclingAllocator(const RecyclingAllocator<Other>&) {}  // NOLINT: allocators must convert.

  // NOLINTBEGIN(bugprone-sizeof-expression): T may well be a pointer.
  T* allocate(size_t count) {
    return count == 1 ? static_cast<T*>(SpareBlocks<sizeof(T)>::Take())
                      : std::allocator<T>().allocate(count);
  }
  void deallocate(T* memory, size_t count) {
    count == 1 ? SpareBlocks<sizeof(T)>::Give(memory)
               : std::allocator<T>().deallocate(memory, count);
  }
  // NOLINTEND(bugprone-sizeof-expression)

  friend bool operator==(const RecyclingAllocator&, const RecyclingAllocator&) = default;
};

template <typename Key, typename Value>
using RecyclingMap =
    std::map<Key, Value, std::less<>, RecyclingAllocator<std::pair<const Key, Value>>>;
template <typename Key, typename Value>
using RecyclingMultimap =
    std::multimap<Key, Value, std::less<>, RecyclingAllocator<std::pair<const Key, Value>>>;
template <typename T>
using RecyclingList = std::list<T, RecyclingAllocator<T>>;

template <typename T, typename... Arguments>
std::shared_ptr<T> MakeRecycled(Arguments&&... arguments) {
  return std::allocate_shared<T>(RecyclingAllocator<T>(), std::forward<Arguments>(arguments)...);
}

// A base for a final class whose `new` and `delete` recycle.
template <typename T>
class Recycled {
 public:
  static void* operator new(size_t /*size*/) { return SpareBlocks<sizeof(T)>::Take(); }
  static void operator delete(void* memory) { SpareBlocks<sizeof(T)>::Give(memory); }

 private:
  friend T;
  Recycled() = default;
};

}  // namespace tensorferry
