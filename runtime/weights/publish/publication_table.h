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

// Routes peers' requests to the versions that this worker offers in one session, and tracks its
// fetches, spare snapshot memory and cached manifests.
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
  // That name's spare, or else one of another name that fits, or else null.
  std::shared_ptr<SnapshotMemory> TakeSpare(const std::string& name, const SnapshotWriter& writer)
      REQUIRES_ENGINE;

  // Lets the session's end interrupt the fetch.
  void AddFetch(const std::shared_ptr<Completion>& fetch) REQUIRES_ENGINE;
  // The manifests of the name's last fetch. The next version usually has the same.
  Manifests KnownManifests(const std::string& name) const REQUIRES_ENGINE;
  void RememberManifests(const std::string& name, Manifests manifests) REQUIRES_ENGINE;

  bool Serve(ServedCall& call) override REQUIRES_ENGINE;
  void OnCallerLost(uint64_t member_id, bool departed) override REQUIRES_ENGINE;
  void OnClosed(const absl::Status& status) override REQUIRES_ENGINE;
  size_t CountUnfinished() const override REQUIRES_ENGINE;

 private:
  using Versions = std::map<uint64_t, std::shared_ptr<OfferedVersion>>;  // By offer id.
  // Oldest first.
  using Spares = std::list<std::pair<std::string, std::shared_ptr<SnapshotMemory>>>;

  void EndFetch(ServedCall& call, const std::shared_ptr<OfferedVersion>& version) REQUIRES_ENGINE;

  Rendezvous& rendezvous_;
  const std::shared_ptr<Versions> versions_ = std::make_shared<Versions>();
  const std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
  uint64_t last_order_ = 0;
  std::vector<std::weak_ptr<Completion>> fetches_;
  std::map<std::string, Manifests> manifests_;
};

}  // namespace tensorferry
