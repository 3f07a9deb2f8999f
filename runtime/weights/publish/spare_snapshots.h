#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"

#include "runtime/weights/publish/snapshot.h"

namespace tensorferry {

// What a worker keeps between its snapshots of each name in one session: the memory of retired
// ones, and which is the newest, since the next delta starts from that. Used under the engine lock.
class SpareSnapshots {
 public:
  // Whether this worker still offers a version of a name.
  using IsInUse = absl::FunctionRef<bool(const std::string& name)>;

  void Add(const std::string& name, std::shared_ptr<SnapshotMemory> memory, IsInUse is_in_use);
  // That name's oldest, or else one of an unused name that fits, or else null. With `spare_newest`,
  // not the one that holds the name's newest snapshot.
  std::shared_ptr<SnapshotMemory> Take(const std::string& name, const SnapshotWriter& writer,
                                       bool spare_newest, IsInUse is_in_use);
  void Clear() { spares_.clear(); }

  void SetNewest(const std::string& name, const std::shared_ptr<const SnapshotContents>& contents);
  // Null if its memory is gone or has been taken.
  std::shared_ptr<const SnapshotContents> Newest(const std::string& name) const;
  // Deltas cost time and memory, so they are prepared only for some versions after a reader asks.
  void NoteDeltasWanted(const std::string& name);
  bool AreDeltasWanted(const std::string& name) const;

 private:
  struct Series {
    std::weak_ptr<const SnapshotContents> newest;
    int wanted_for = 0;  // Versions.
  };

  std::list<std::pair<std::string, std::shared_ptr<SnapshotMemory>>> spares_;  // Oldest first.
  std::map<std::string, Series> series_;
};

}  // namespace tensorferry
