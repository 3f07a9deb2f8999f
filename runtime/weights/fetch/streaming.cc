#include "runtime/weights/fetch/streaming.h"

#include "runtime/weights/fetch/piece_reader.h"

namespace tensorferry {
namespace {

// Larger parts would be no faster, and the caller would wait longer for the first.
constexpr uint64_t kMaxStreamedPart = 64 << 20;

}  // namespace

absl::Status Streaming::Read(Sources& sources, const WaitLimit& wait_limit) {
  FERRY_RETURN_IF_ERROR(sources.CheckKnowsEveryName());
  FetchProblems problems;
  // A tied tensor is read for each of its names, since keeping it would go past the buffer.
  const std::vector<Target> targets = WholeTargets(sources.catalog(), Ties::kApart, problems);
  for (const Target& target : targets) {  // Before planning, which takes memory in proportion.
    FERRY_RETURN_IF_ERROR(
        CheckAllocatable({&target, 1}, request_.device, request_.allocation_limit));
  }
  FERRY_ASSIGN_OR_RETURN(const auto assignments, Plan(sources, targets, problems, wait_limit));
  FERRY_RETURN_IF_ERROR(sources.HoldAll(assignments, wait_limit));
  info_ = DescribeVersion(sources);
  {
    const MutexLock lock(mutex_);
    open_ = true;
    changed_.notify_all();
  }
  // With parts of half the buffer, one arrives while the caller takes another.
  const uint64_t most =
      std::min({buffer_size_ / 2, kMaxStreamedPart, uint64_t{request_.allocation_limit}});
  for (auto next = targets.begin(); next != targets.end();) {
    const auto first = next;
    uint64_t size = next++->size();
    for (; next != targets.end() && size + next->size() <= most; ++next) size += next->size();
    if (!AwaitRoom(size, wait_limit.cancel)) return absl::CancelledError();
    FERRY_RETURN_IF_ERROR(ReadPart(sources, {first, next}, wait_limit.cancel));
  }
  if (!AwaitRoom(UINT64_MAX, wait_limit.cancel)) return absl::CancelledError();
  Report(sources);
  return absl::OkStatus();
}

bool Streaming::AwaitRoom(uint64_t size, const std::stop_token& cancel) {
  const MutexLock lock(mutex_);
  return changed_.wait(mutex_, cancel, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return buffer_.empty() || (size <= buffer_size_ && buffered_ <= buffer_size_ - size);
  });
}

absl::Status Streaming::ReadPart(Sources& sources, std::vector<Target> part,
                                 const std::stop_token& cancel) {
  FERRY_ASSIGN_OR_RETURN(std::vector<Tensor> tensors,
                         AllocateTargets(part, request_.device, request_.allocation_limit));
  PieceReader reader(member_, sources, part, /*replica=*/nullptr, /*progress=*/nullptr);
  FERRY_RETURN_IF_ERROR(reader.Read({}, PiecesOf(part), {After(timeout_), cancel}));
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < part.size(); ++i) {
    buffered_ += part[i].size();
    buffer_.emplace_back(part[i].shard.spec.name, std::move(tensors[i]));
  }
  changed_.notify_all();
  return absl::OkStatus();
}

void Streaming::OnEnd(const absl::Status& /*status*/) {
  const MutexLock lock(mutex_);
  ended_ = true;
  changed_.notify_all();
}

absl::Status Streaming::AwaitOpen(const std::stop_token& cancel) {
  const std::stop_callback on_cancel(cancel, [this] { Cancel(); });
  MutexLock lock(mutex_);
  changed_.wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return open_ || ended_; });
  if (open_) return absl::OkStatus();
  lock.Unlock();
  return Wait(absl::InfiniteDuration());
}

absl::StatusOr<std::optional<Streaming::Item>> Streaming::Next(const WaitLimit& wait_limit) {
  MutexLock lock(mutex_);
  const auto ready = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !buffer_.empty() || ended_;
  };
  if (!changed_.wait_until(mutex_, wait_limit.cancel, wait_limit.deadline, ready)) {
    return wait_limit.cancel.stop_requested()
               ? absl::CancelledError("the wait for the next tensor was cancelled")
               : StillPendingError("the next tensor has not come yet; the stream goes on");
  }
  if (buffer_.empty()) {
    const bool complete = taken_ == info_.tensors.size();
    lock.Unlock();
    absl::Status status = Wait(absl::InfiniteDuration());
    if (!complete) return status;
    return std::nullopt;
  }
  Item item = std::move(buffer_.front());
  buffer_.pop_front();
  buffered_ -= item.second.view().byte_size();
  const bool is_last = ++taken_ == info_.tensors.size();
  changed_.notify_all();
  lock.Unlock();
  // So that this reader has been counted even if it stops at once.
  if (is_last) Wait(absl::InfiniteDuration()).IgnoreError();
  return item;
}

void Streaming::Close() {
  Cancel();
  Wait(absl::InfiniteDuration()).IgnoreError();
  std::deque<Item> dropped;
  const MutexLock lock(mutex_);
  dropped.swap(buffer_);
}

}  // namespace tensorferry
