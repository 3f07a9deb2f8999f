#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "runtime/weights/delta/delta.h"
#include "runtime/weights/fetch/read_plan.h"

namespace tensorferry {

// Which version of one name this worker last put into which memory. It is only a guess, since the
// program may have written there: checksums decide. Any thread may call it.
class FetchedMemory {
 public:
  struct Version {
    uint64_t instance;
    uint64_t run;
    std::weak_ptr<Delta> delta = {};  // The one that led to it, while a replica keeps that.
  };

  // The version that most of the targets' bytes hold, and which targets hold it.
  struct Base {
    Version version;
    std::vector<bool> held_by;
  };

  std::optional<Base> FindBase(const std::vector<Target>& targets, uint64_t run) const;
  void Remember(const std::vector<Target>& targets, const Version& version);

  // In bytes per second, as the last large read of whole bytes found it.
  std::atomic<double> link_speed = 1e8;

 private:
  mutable Mutex mutex_;
  std::deque<Version> versions_ ABSL_GUARDED_BY(mutex_);                     // Oldest first.
  absl::flat_hash_map<size_t, uint64_t> instances_ ABSL_GUARDED_BY(mutex_);  // By a shard's hash.
};

}  // namespace tensorferry
