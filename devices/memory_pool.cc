#include "devices/memory_pool.h"

#include <algorithm>
#include <bit>

#include "base/recycling.h"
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
  absl::StatusOr<MemoryOwner> block = TryAllocate(size);
  // The room may be in a block that was dropped a moment ago.
  if (!block.ok() && allocator_->AwaitUses()) block = TryAllocate(size);
  if (block.ok()) return block;
  TrimTo(0);
  return TryAllocate(size);
}

absl::StatusOr<MemoryOwner> MemoryPool::TryAllocate(size_t size) {
  if (MemoryOwner idle = TakeIdle(size)) return idle;
  const size_t rounded = RoundToSizeClass(size);
  if (void* memory = allocator_->Allocate(rounded)) return Lend({memory, rounded});
  return Error(absl::StatusCode::kResourceExhausted, "cannot allocate ", FormatByteSize(size));
}

MemoryOwner MemoryPool::Lend(Block block) {
  auto drop = [pool = shared_from_this(), block](void*) {
    if (pool->fork_guard_.forked()) return;  // A mutex may have been held at the fork.
    pool->allocator_->AfterUse(block.memory, block.size, [pool, block] { pool->Return(block); });
  };
  return {block.memory, std::move(drop), RecyclingAllocator<std::byte>()};
}

MemoryOwner MemoryPool::TakeIdle(size_t size) {
  const size_t rounded = RoundToSizeClass(size);
  MutexLock lock(mutex_);
  auto newest = idle_by_size_.upper_bound(rounded);
  if (newest == idle_by_size_.begin() || (--newest)->first != rounded) return nullptr;
  const Block block = *newest->second;
  idle_.erase(newest->second);
  idle_by_size_.erase(newest);
  idle_bytes_ -= rounded;
  lock.Unlock();
  return Lend(block);
}

void MemoryPool::Return(Block block) {
  if (block.size > idle_limit_) return allocator_->Free(block.memory, block.size);
  {
    const MutexLock lock(mutex_);
    idle_by_size_.emplace(block.size, idle_.insert(idle_.end(), block));
    idle_bytes_ += block.size;
    if (idle_bytes_ <= idle_limit_) return;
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
