#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "runtime/weights/call_waiter.h"
#include "runtime/weights/fetch/read_plan.h"
#include "runtime/weights/publish/publication_table.h"

namespace tensorferry {

// A source, and the pieces to read from it.
struct Assignment {
  v1::Source source;
  std::deque<Piece> pieces;
};

// What one fetch knows of the version instance that it reads: which workers have it, in which
// layouts, and which have failed. It lives on the stack of the fetch's thread.
class Sources {
 public:
  Sources(const MemberContext& member, std::string name, Descriptions known)
      : member_(member), name_(std::move(name)), known_(std::move(known)) {}
  ~Sources() { Detach(); }
  Sources(const Sources&) = delete;
  Sources& operator=(const Sources&) = delete;

  // Waits for the version to be published, and fixes the instance to read.
  absl::Status Find(std::optional<int64_t> version, const WaitLimit& wait_limit);
  // Asks the master who has that instance now. Without an answer, keeps the known sources.
  absl::Status Refresh(const WaitLimit& wait_limit);

  const v1::Edition& instance() const { return instance_; }
  const TensorCatalog& catalog() const { return catalog_; }
  const Structures& structures() const { return structures_; }
  // For the name's next fetch.
  Descriptions descriptions() const { return {manifests_, known_.structures}; }
  // Whether the catalog has everything that was published.
  bool complete() const { return complete_; }
  absl::Status CheckKnowsEveryName() const;
  // How many names were published, or more than there can be if that is unknown.
  uint64_t CountTensors() const { return tensor_count_; }
  // The error that explains why published data is no longer available.
  absl::Status Loss() const;

  // How often a source has failed.
  size_t failures() const { return failures_; }
  // By the catalog's numbers, in order of rank. They last until the next Refresh.
  std::vector<std::vector<const v1::Source*>> PublishersByLayout() const;
  // Asks the publishers whether they still have all of it.
  absl::StatusOr<bool> PublishersHaveAll(const WaitLimit& wait_limit);

  // Returns the name to put in a call to `source`. That call attaches the fetch there, so the
  // source waits for the fetch when it retires.
  v1::FetchName AttachTo(const v1::Source& source);
  // Attaches to the assigned publishers now, for a fetch that must wait before it reads.
  absl::Status HoldPublishers(const std::vector<Assignment>& assignments,
                              const WaitLimit& wait_limit);
  // Attaches to every publisher, and to the assigned readers.
  absl::Status HoldAll(const std::vector<Assignment>& assignments, const WaitLimit& wait_limit);
  // The call that asks a source whether its memory has changed, or null if it is not attached.
  std::shared_ptr<PeerCall> MakeConfirmCall(const v1::Source& source) const;
  // Detaches from every remaining source, without waiting.
  void Detach();

  // Whether whole bytes would come from it more slowly than a delta can be made and checked.
  bool IsBehindSlowLink(const v1::Source& source) const;
  bool HasSlowLink() const;
  // Has Detach tell those sources to prepare deltas for later versions.
  enum Wanted { kNowhere, kOnSlowLinks, kOnAnyLink };
  void WantChanges(Wanted wanted) { wanted_ = wanted; }

  void Exclude(uint64_t offer_id) { excluded_.insert(offer_id); }
  void ExcludeReplicas();
  void NoteFailure(const v1::Source& source, const absl::Status& status);
  // From now on, uses only sources that cannot be waiting for this fetch's replica.
  void ServeAs(uint64_t offer_id, uint64_t rank);
  bool serves() const { return own_rank_ != 0; }

  // With `accept`, only among the sources that it accepts.
  std::vector<Assignment> Assign(const std::vector<Target>& targets,
                                 const std::vector<Piece>& needed, std::vector<Piece>& uncovered,
                                 const std::function<bool(const v1::Source&)>& accept = nullptr);
  // Fails unless the sources cover every target.
  absl::StatusOr<std::vector<Assignment>> AssignAll(const std::vector<Target>& targets);

 private:
  // Returns the layouts of the sources that still have the version.
  absl::StatusOr<std::set<uint64_t>> AttachToAll(const std::vector<const v1::Source*>& sources,
                                                 const WaitLimit& wait_limit);
  absl::Status LoadManifests(const WaitLimit& wait_limit);
  absl::Status LoadStructures(const WaitLimit& wait_limit);
  absl::Status AwaitMembers(const WaitLimit& wait_limit) const;
  void AskForManifest(CallWaiter& calls, const v1::Source& source);
  // Best first.
  std::vector<const v1::Source*> Usable();
  int64_t TierOf(const v1::Offer& offer) const;
  v1::PeerRequest MakeEndRequest(uint64_t offer_id) const;

  const MemberContext& member_;
  const std::string name_;
  Descriptions known_;
  v1::Edition instance_;
  Manifests manifests_;
  Structures structures_;
  std::map<uint64_t, uint32_t> layout_numbers_;  // By ManifestOf.
  TensorCatalog catalog_;
  bool complete_ = false;
  uint64_t tensor_count_ = UINT64_MAX;

  const uint64_t fetch_id_ = RandomId();
  std::map<uint64_t, v1::Source> attached_;  // By offer.
  std::set<uint64_t> excluded_;              // Offers.
  absl::Status failure_;
  size_t failures_ = 0;
  uint64_t own_rank_ = 0;
  Wanted wanted_ = kNowhere;
};

}  // namespace tensorferry
