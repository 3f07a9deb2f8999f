#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "runtime/weights/delta/delta.h"

namespace tensorferry {

// The block checksums of a snapshot's pieces, so that readers with one layout cost one pass. Any
// thread may call it.
class BlockChecksumCache {
 public:
  // Empty if there are none.
  std::vector<uint64_t> Find(const std::string& key) const;
  void Add(const std::string& key, std::vector<uint64_t> checksums);
  void Clear();

 private:
  mutable Mutex mutex_;
  absl::flat_hash_map<std::string, std::vector<uint64_t>> known_ ABSL_GUARDED_BY(mutex_);
};

// A checked ReadChanges, and what its source knows. The shards must outlive the answer.
struct PatchRequest {
  struct Piece {
    const LocalShard* shard;  // The first of its tie.
    Box box;
    DType dtype;          // The reader's.
    bool filled = false;  // Whether the memory holds the version yet.
  };

  std::vector<Piece> pieces = {};
  // From the reader's version to this one. Without any, the reader gets only checksums.
  std::vector<std::shared_ptr<Delta>> steps = {};
  double link_speed = 0;  // As in ReadChanges.
  // For a replica: the delta that filled it, whose checksums are the publishers'.
  std::shared_ptr<Delta> received;
  GpuEvents earlier_work;
  BlockChecksumCache* cache = nullptr;  // Null if the memory may change.
};

// Returns a serialised v1::Patches. It reads the memory, so call it without the engine lock.
absl::StatusOr<std::string> MakePatches(const PatchRequest& request, const WaitLimit& wait_limit);

}  // namespace tensorferry
