#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <map>
#include <memory>

#include "absl/status/statusor.h"

#include "base/mutex.h"
#include "base/ownership.h"
#include "base/system.h"

namespace tensorferry {

// A source of one device's memory. Any thread may call it.
class Allocator {
 public:
  virtual ~Allocator() = default;
  // Null if there is no room.
  virtual void* Allocate(size_t size) = 0;
  virtual void Free(void* memory, size_t size) = 0;

  // For a block that has been dropped. Calls `reuse` once the device has finished the work that it
  // has been given so far, or else frees the block.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): an override keeps it.
  virtual void AfterUse(void* /*memory*/, size_t /*size*/, std::function<void()> reuse) { reuse(); }
  // Hurries those calls, and waits a moment for them. Returns whether there were any.
  virtual bool AwaitUses() { return false; }
};

// A caching allocator, since touching fresh memory costs more than filling it. A device shares it
// with the blocks that it hands out. Any thread may call it.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  // Keeps at most `idle_limit` bytes that nobody uses, dropping the oldest first.
  MemoryPool(std::unique_ptr<Allocator> allocator, size_t idle_limit);
  ~MemoryPool();

  // get() of the result is the block's address.
  absl::StatusOr<MemoryOwner> Allocate(size_t size);
  // The same, if an idle block fits. It does not call the allocator.
  MemoryOwner TakeIdle(size_t size);

 private:
  struct Block {
    void* memory;
    size_t size;
  };

  absl::StatusOr<MemoryOwner> TryAllocate(size_t size);
  MemoryOwner Lend(Block block);
  void Return(Block block);
  void TrimTo(size_t limit);

  const std::unique_ptr<Allocator> allocator_;
  const size_t idle_limit_;
  const ForkGuard fork_guard_;

  Mutex mutex_;
  std::list<Block> idle_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  std::multimap<size_t, std::list<Block>::iterator> idle_by_size_ ABSL_GUARDED_BY(mutex_);
  size_t idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorferry
