// Per-thread free lists. Every transfer creates and destroys the same few objects, and reusing
// their memory saves most calls to malloc and free.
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

// The calling thread's unused blocks of one size. Any thread may free another's block.
template <size_t kSize>
class FreeList {
 public:
  static void* Allocate() {
    if (Block* block = state_.first) [[likely]] {
      state_ = {block->next, state_.room + 1};
      return block;
    }
    [[maybe_unused]] static thread_local const ThreadCleanup cleanup;
    return ::operator new(kSize);
  }

  static void Free(void* memory) {
    if (state_.room == 0) [[unlikely]]
      return ::operator delete(memory);
    state_ = {new (memory) Block{state_.first}, state_.room - 1};
  }

 private:
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  static constexpr size_t kMaxBlocks = 0;  // The sanitizer must see each block freed.
#else
  static constexpr size_t kMaxBlocks = 128;
#endif

  struct Block {
    Block* next;
  };
  static_assert(kSize >= sizeof(Block));

  struct State {
    Block* first;
    size_t room;  // 0 before the thread's first Allocate, and once the thread exits.
  };

  struct ThreadCleanup {
    ThreadCleanup() { state_.room = kMaxBlocks; }
    ~ThreadCleanup() {
      for (Block* block = std::exchange(state_, {}).first; block != nullptr;)
        ::operator delete(std::exchange(block, block->next));
    }
  };

  static constinit inline thread_local State state_{};
};

template <typename T>
struct RecyclingAllocator {
  using value_type = T;

  RecyclingAllocator() = default;
  template <typename Other>
  RecyclingAllocator(const RecyclingAllocator<Other>&) {}  // NOLINT: allocators must convert.

  // NOLINTBEGIN(bugprone-sizeof-expression): T may well be a pointer.
  T* allocate(size_t count) {
    return count == 1 ? static_cast<T*>(FreeList<sizeof(T)>::Allocate())
                      : std::allocator<T>().allocate(count);
  }
  void deallocate(T* memory, size_t count) {
    count == 1 ? FreeList<sizeof(T)>::Free(memory) : std::allocator<T>().deallocate(memory, count);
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
  static void* operator new(size_t /*size*/) { return FreeList<sizeof(T)>::Allocate(); }
  static void operator delete(void* memory) { FreeList<sizeof(T)>::Free(memory); }

 private:
  friend T;
  Recycled() = default;
};

}  // namespace tensorferry
