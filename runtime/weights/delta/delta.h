// What changed from one version of a worker's shards to the next. A delta need not be complete:
// readers check the result by checksums, and fetch whatever still differs.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"
#include "runtime/weights/manifest.h"

namespace tensorferry {

// The changes within one box of a shard.
struct Patch {
  Box box;
  bool dense = false;  // Too much changed to list.
  uint32_t count = 0;
  std::string encoded = {};
  std::vector<uint64_t> checksums = {};  // Of the box's new blocks, if they came with it.
};

// One step of a history, which links to the step before. The versions that it leads to share it,
// and any thread may call it.
class Delta {
 public:
  // `base` is the version instance that it starts from, to which `earlier` leads, if there is one.
  Delta(uint64_t base, std::shared_ptr<Delta> earlier, uint64_t shard_bytes)
      : base_(base), shard_bytes_(shard_bytes), earlier_(std::move(earlier)) {}
  virtual ~Delta() = default;

  // The steps back to that instance, beginning with `newest`. Empty if they do not reach it.
  static std::vector<std::shared_ptr<Delta>> StepsSince(uint64_t base,
                                                        std::shared_ptr<Delta> newest);

  // The known patches of `shard` that overlap `box`. They are disjoint, and last as long as this.
  virtual absl::StatusOr<std::vector<const Patch*>> PatchesOf(const ShardSpec& shard,
                                                              const Box& box,
                                                              const WaitLimit& wait_limit) = 0;
  // Drops the earlier steps for which the history has no room. Until this one is complete, it is
  // expected to be as large as the last.
  void Trim(bool is_complete);

 protected:
  // Names a shard across versions.
  static std::string KeyOf(const ShardSpec& shard);
  void CountMemory(const Patch& patch);

 private:
  std::shared_ptr<Delta> earlier() const;

  const uint64_t base_;
  const uint64_t shard_bytes_;
  std::atomic<uint64_t> memory_ = 0;
  mutable Mutex mutex_;
  std::shared_ptr<Delta> earlier_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
