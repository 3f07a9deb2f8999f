#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/calls/call_table.h"
#include "runtime/rendezvous/completion.h"
#include "runtime/weights/publish/offered_version.h"

namespace tensorferry {

// Manifests by layout.
using Manifests = std::map<uint64_t, std::shared_ptr<const Manifest>>;

// What one worker offers and fetches in one session. Used under the engine's lock.
class PublicationTable : public CallService {
 public:
  explicit PublicationTable(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  absl::Status Add(const std::shared_ptr<OfferedVersion>& version);
  // Including those that are still draining.
  std::vector<std::shared_ptr<OfferedVersion>> List() const;
  // Those that this worker has published under a name, oldest first.
  std::vector<std::shared_ptr<OfferedVersion>> ListPublished(const std::string& name) const;
  // It stays until its memory is free. Its snapshot's memory is then kept as its name's spare.
  void RemoveWhenFree(const std::shared_ptr<OfferedVersion>& version);
  // That name's spare, or else one of another name that fits, or else null.
  std::shared_ptr<SnapshotMemory> TakeSpare(const std::string& name, const SnapshotWriter& writer);

  // So that the session's end interrupts it.
  void AddFetch(const std::shared_ptr<Completion>& fetch);
  // Those of the last fetch of that name. The next version usually has the same.
  Manifests KnownManifests(const std::string& name) const;
  void RememberManifests(const std::string& name, Manifests manifests);

  bool Serve(ServedCall& call) override;
  void OnCallerLost(uint64_t member_id, bool departed) override;
  void OnClosed(const absl::Status& status) override;
  size_t CountUnfinished() const override;

 private:
  using Versions = std::map<uint64_t, std::shared_ptr<OfferedVersion>>;  // By offer id.

  using Spares =
      std::list<std::pair<std::string, std::shared_ptr<SnapshotMemory>>>;  // Oldest first.

  void EndFetch(ServedCall& call, const std::shared_ptr<OfferedVersion>& version);

  Rendezvous& rendezvous_;
  const std::shared_ptr<Versions> versions_ = std::make_shared<Versions>();
  const std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
  uint64_t last_order_ = 0;
  std::vector<std::weak_ptr<Completion>> fetches_;
  std::map<std::string, Manifests> manifests_;
};

}  // namespace tensorferry
