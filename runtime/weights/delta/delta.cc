#include "runtime/weights/delta/delta.h"

#include "absl/strings/str_cat.h"

namespace tensorferry {
namespace {

constexpr int kMaxSteps = 32;
// A history may take this part of its shards' size, or the minimum.
constexpr uint64_t kHistoryShare = 25;
constexpr uint64_t kMinHistorySize = 2 << 20;

}  // namespace

std::vector<std::shared_ptr<Delta>> Delta::StepsSince(uint64_t base,
                                                      std::shared_ptr<Delta> newest) {
  std::vector<std::shared_ptr<Delta>> steps;
  for (auto step = std::move(newest); step != nullptr; step = step->earlier()) {
    steps.push_back(step);
    if (step->base_ == base) return steps;
  }
  return {};
}

void Delta::Trim(bool is_complete) {
  const uint64_t room = std::max(shard_bytes_ / kHistoryShare, kMinHistorySize);
  std::shared_ptr<Delta> last;  // Null for this one.
  std::shared_ptr<Delta> step = earlier();
  uint64_t used = memory_;
  if (!is_complete && step != nullptr) used = std::max<uint64_t>(used, step->memory_);
  for (int count = 1; step != nullptr && count < kMaxSteps; ++count) {
    if ((used += step->memory_) > room) break;
    last = std::exchange(step, step->earlier());
  }
  Delta& kept = last != nullptr ? *last : *this;
  const MutexLock lock(kept.mutex_);
  kept.earlier_.reset();
}

std::shared_ptr<Delta> Delta::earlier() const {
  const MutexLock lock(mutex_);
  return earlier_;
}

std::string Delta::KeyOf(const ShardSpec& shard) {
  return absl::StrCat(static_cast<int>(shard.dtype), shard.box.ToString(), shard.name);
}

void Delta::CountMemory(const Patch& patch) {
  memory_ += sizeof(Patch) + patch.encoded.size() + patch.checksums.size() * sizeof(uint64_t);
}

}  // namespace tensorferry
