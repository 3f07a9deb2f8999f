#include "devices/memory_pool.h"

#include <algorithm>
#include <bit>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// Eight sizes to each power of two: similar shapes share blocks, and at most an eighth is wasted.
size_t RoundToSizeClass(size_t size) {
  const size_t step = std::max<size_t>(64, std::bit_floor(size) / 8);
  return std::max(step, (size + step - 1) / step * step);
}

}  // namespace

MemoryPool::MemoryPool(std::unique_ptr<Allocator> allocator, size_t idle_limit)
    : allocator_(std::move(allocator)), idle_limit_(idle_limit) {}

MemoryPool::~MemoryPool() {
  if (!fork_guard_.forked()) TrimTo(0);
}

absl::StatusOr<MemoryOwner> MemoryPool::Allocate(size_t size) {
  const size_t rounded = RoundToSizeClass(size);
  allocator_->Collect();
  void* memory = TakeIdle(rounded);
  if (memory == nullptr) memory = allocator_->Allocate(rounded);
  if (memory == nullptr) {
    TrimTo(0);
    memory = allocator_->Allocate(rounded);
  }
  if (memory == nullptr) {
    return Error(absl::StatusCode::kResourceExhausted, "cannot allocate ", FormatByteSize(size));
  }
  return MemoryOwner(memory, [pool = shared_from_this(), rounded](void* block) {
    if (pool->fork_guard_.forked()) return;  // A mutex may have been held at the fork.
    pool->allocator_->AfterUse([pool, block, rounded] { pool->Return({block, rounded}); });
  });
}

void* MemoryPool::TakeIdle(size_t size) {
  const MutexLock lock(mutex_);
  auto newest = idle_by_size_.upper_bound(size);
  if (newest == idle_by_size_.begin() || (--newest)->first != size) return nullptr;
  void* memory = newest->second->memory;
  idle_.erase(newest->second);
  idle_by_size_.erase(newest);
  idle_bytes_ -= size;
  return memory;
}

void MemoryPool::Return(Block block) {
  if (block.size > idle_limit_) return allocator_->Free(block.memory, block.size);
  {
    const MutexLock lock(mutex_);
    idle_by_size_.emplace(block.size, idle_.insert(idle_.end(), block));
    idle_bytes_ += block.size;
  }
  TrimTo(idle_limit_);
}

void MemoryPool::TrimTo(size_t limit) {
  std::list<Block> dropped;
  {
    const MutexLock lock(mutex_);
    while (idle_bytes_ > limit) {
      idle_bytes_ -= idle_.front().size;
      idle_by_size_.erase(idle_by_size_.lower_bound(idle_.front().size));
      dropped.splice(dropped.end(), idle_, idle_.begin());
    }
  }
  for (const Block& block : dropped) allocator_->Free(block.memory, block.size);
}

}  // namespace tensorferry
