#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"

#include "base/system.h"
#include "devices/allocator.h"

namespace tensorferry {

// Reuses freed blocks, since touching fresh memory costs more than filling it. Any thread may call
// it.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  // Keeps at most `idle_limit` bytes that nobody uses, dropping the oldest first.
  MemoryPool(std::unique_ptr<Allocator> allocator, size_t idle_limit);
  ~MemoryPool();

  // The block keeps the pool alive.
  absl::StatusOr<std::shared_ptr<void>> Allocate(size_t size);

 private:
  struct Block {
    void* memory;
    size_t size;
  };

  void* TakeIdle(size_t size);
  void Return(Block block);
  void TrimTo(size_t limit);

  const std::unique_ptr<Allocator> allocator_;
  const size_t idle_limit_;
  const ForkGuard fork_guard_;

  std::mutex mutex_;
  std::list<Block> idle_;  // Oldest first.
  std::multimap<size_t, std::list<Block>::iterator> idle_by_size_;
  size_t idle_bytes_ = 0;
};

}  // namespace tensorferry
