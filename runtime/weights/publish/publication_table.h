#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/limits.h"
#include "base/recent_map.h"
#include "runtime/calls/call_table.h"
#include "runtime/rendezvous/completion.h"
#include "runtime/weights/fetch/fetched_memory.h"
#include "runtime/weights/publish/offered_version.h"
#include "runtime/weights/publish/spare_snapshots.h"

namespace tensorferry {

using Manifests = std::map<uint64_t, std::shared_ptr<const Manifest>>;

// What a fetch has learnt of a version besides its tensors, by checksum.
struct Descriptions {
  Manifests manifests;
  std::map<uint64_t, Structures> structures;
};

// Routes peers' requests to the versions that this worker offers in one session, and tracks its
// fetches, what they left behind, and spare snapshot memory.
class PublicationTable : public CallService {
 public:
  explicit PublicationTable(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  absl::Status Add(const std::shared_ptr<OfferedVersion>& version) REQUIRES_ENGINE;
  // Includes retired versions that are still being read.
  std::vector<std::shared_ptr<OfferedVersion>> List() const REQUIRES_ENGINE;
  // The versions that this worker has published under a name, oldest first.
  std::vector<std::shared_ptr<OfferedVersion>> ListPublished(const std::string& name) const
      REQUIRES_ENGINE;
  // Removes the version once no peer reads it, and keeps its snapshot memory as the name's spare.
  void RemoveWhenFree(const std::shared_ptr<OfferedVersion>& version) REQUIRES_ENGINE;
  // As SpareSnapshots::Take.
  std::shared_ptr<SnapshotMemory> TakeSpare(const std::string& name, const SnapshotWriter& writer,
                                            bool spare_newest) REQUIRES_ENGINE;
  SpareSnapshots& spares() REQUIRES_ENGINE { return *spares_; }

  // Lets the session's end interrupt the fetch.
  void AddFetch(const std::shared_ptr<Completion>& fetch) REQUIRES_ENGINE;
  // Those of the name's last fetch. The next version usually has the same manifests.
  Descriptions KnownDescriptions(const std::string& name) REQUIRES_ENGINE;
  void RememberDescriptions(const std::string& name, Descriptions descriptions) REQUIRES_ENGINE;
  std::shared_ptr<FetchedMemory> FetchedMemoryOf(const std::string& name) REQUIRES_ENGINE;

  bool Serve(ServedCall& call) override REQUIRES_ENGINE;
  void OnCallerLost(uint64_t member_id, bool departed) override REQUIRES_ENGINE;
  void OnClosed(const absl::Status& status) override REQUIRES_ENGINE;
  size_t CountUnfinished() const override REQUIRES_ENGINE;

 private:
  using Versions = std::map<uint64_t, std::shared_ptr<OfferedVersion>>;  // By offer id.

  static constexpr size_t kNamesDescribed = 16;

  void EndFetch(ServedCall& call, const std::shared_ptr<OfferedVersion>& version) REQUIRES_ENGINE;

  Rendezvous& rendezvous_;
  const std::shared_ptr<Versions> versions_ = std::make_shared<Versions>();
  const std::shared_ptr<SpareSnapshots> spares_ = std::make_shared<SpareSnapshots>();
  uint64_t last_order_ = 0;
  std::vector<std::weak_ptr<Completion>> fetches_;
  RecentMap<Descriptions> descriptions_{kNamesDescribed};
  RecentMap<std::shared_ptr<FetchedMemory>> fetched_memory_{kMaxPublications};
};

}  // namespace tensorferry
