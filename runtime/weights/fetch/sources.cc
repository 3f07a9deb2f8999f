#include "runtime/weights/fetch/sources.h"

#include <algorithm>
#include <random>

#include "dataplane/hardware/rdma_ports.h"
#include "runtime/weights/fetch/structure_reader.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kRefreshTimeout = 1s;
constexpr absl::Duration kDetachTimeout = absl::Seconds(5);
// More sources would only cost more links.
constexpr size_t kMaxSourcesOfOneLayout = 4;
// From here on, whole bytes come about as fast as a few cores can compare and check them.
constexpr double kFastLinkGigabits = 50;

bool HasFastRdmaPort() {
  static const bool kHasOne = std::ranges::any_of(ListRdmaPorts(), [](const RdmaPort& port) {
    return port.usable() && port.gigabits >= kFastLinkGigabits;
  });
  return kHasOne;
}

}  // namespace

absl::Status Sources::Find(std::optional<int64_t> version, const WaitLimit& wait_limit) {
  v1::FindVersionRequest request;
  request.set_member_id(member_.handle);
  request.set_name(name_);
  if (version) request.set_version(*version);
  FERRY_ASSIGN_OR_RETURN(instance_, member_.directory.Find(request, wait_limit));
  FERRY_RETURN_IF_ERROR(LoadManifests(wait_limit));
  FERRY_RETURN_IF_ERROR(LoadStructures(wait_limit));
  complete_ =
      instance_.lost_layouts().empty() &&
      std::all_of(instance_.sources().begin(), instance_.sources().end(), [&](const auto& each) {
        return each.offer().replica() || manifests_.contains(ManifestOf(each.offer()));
      });
  if (complete_) tensor_count_ = catalog_.tensors().size();
  for (const v1::Source& source : instance_.sources()) {
    if (source.offer().replica())
      tensor_count_ = std::min(tensor_count_, source.offer().tensor_count());
  }
  return absl::OkStatus();
}

absl::Status Sources::Refresh(const WaitLimit& wait_limit) {
  v1::FindVersionRequest request;
  request.set_member_id(member_.handle);
  request.set_name(name_);
  request.set_edition(instance_.id());
  absl::StatusOr<v1::Edition> found = member_.directory.Find(
      request, {std::min(wait_limit.deadline, Now() + kRefreshTimeout), wait_limit.cancel});
  if (found.ok()) instance_ = *std::move(found);
  // A source that has begun to retire is no longer listed, but still serves this fetch.
  for (const auto& entry : attached_) {
    const auto is_it = [&](const v1::Source& each) { return each.offer().id() == entry.first; };
    if (std::ranges::none_of(instance_.sources(), is_it)) *instance_.add_sources() = entry.second;
  }
  return LoadManifests(wait_limit);
}

absl::Status Sources::AwaitMembers(const WaitLimit& wait_limit) const {
  const auto knows_them = [&](const WorkerSession& session) REQUIRES_ENGINE {
    return session.rendezvous->version() >= instance_.session_version() ||
           std::ranges::all_of(instance_.sources(), [&](const v1::Source& source) REQUIRES_ENGINE {
             return session.rendezvous->HasMember(source.member(), source.member_id());
           });
  };
  while (true) {
    FERRY_ASSIGN_OR_RETURN(const bool known, member_.With(knows_them));
    if (known) return absl::OkStatus();
    if (!wait_limit.Pause(1ms))
      return wait_limit.GaveUp("the master has not told who its sources are");
  }
}

absl::Status Sources::LoadManifests(const WaitLimit& wait_limit) {
  FERRY_RETURN_IF_ERROR(AwaitMembers(wait_limit));
  std::vector<const v1::Source*> in_order;
  for (const v1::Source& source : instance_.sources()) in_order.push_back(&source);
  std::sort(in_order.begin(), in_order.end(),
            [](const auto* a, const auto* b) { return a->offer().rank() < b->offer().rank(); });

  // Each round learns a layout, or rules out a source of it.
  for (CallWaiter calls(member_);;) {
    std::set<uint64_t> asked;
    std::vector<const v1::Source*> usable = Usable();
    // Ask publishers first: the fetch depends on them anyway.
    std::stable_partition(usable.begin(), usable.end(),
                          [](const auto* each) { return !each->offer().replica(); });
    for (const v1::Source* source : usable) {
      const uint64_t layout = ManifestOf(source->offer());
      if (const auto found = known_.manifests.find(layout); found != known_.manifests.end())
        manifests_.insert(*found);
      if (!manifests_.contains(layout) && asked.insert(layout).second)
        AskForManifest(calls, *source);
    }
    if (calls.idle()) break;
    FERRY_RETURN_IF_ERROR(calls.AwaitAll(wait_limit, "", " has not said what it has"));
  }
  // By rank, so that every reader sees the names in the same order.
  for (const v1::Source* source : in_order) {
    const auto manifest = manifests_.find(ManifestOf(source->offer()));
    if (manifest == manifests_.end() || layout_numbers_.contains(manifest->first)) continue;
    layout_numbers_[manifest->first] = catalog_.Add(manifest->second, manifests_.size());
  }
  return absl::OkStatus();
}

absl::Status Sources::LoadStructures(const WaitLimit& wait_limit) {
  if (std::ranges::none_of(instance_.sources(),
                           [](const v1::Source& each) { return each.offer().structures() != 0; })) {
    known_.structures.clear();
    return absl::OkStatus();
  }
  StructureReader reader(member_, instance_, std::move(known_.structures),
                         std::bind_front(&Sources::NoteFailure, this));
  FERRY_ASSIGN_OR_RETURN(std::optional<Structures> all, reader.Read(Usable(), wait_limit));
  if (!all) return WithContext("nobody has all of that version's structure any longer", Loss());
  structures_ = *std::move(all);
  known_.structures = reader.TakeKnown();
  return absl::OkStatus();
}

void Sources::AskForManifest(CallWaiter& calls, const v1::Source& source) {
  v1::PeerRequest request;
  request.mutable_describe_version()->set_offer_id(source.offer().id());
  calls.Add(member_.MakeCall(request), source.member(), [this, &source](const PeerCall& call) {
    absl::StatusOr<Manifest> manifest =
        call.status().ok() ? DecodeManifest(call.answer()) : call.status();
    if (!manifest.ok()) return NoteFailure(source, manifest.status());
    manifests_[ManifestOf(source.offer())] = std::make_shared<const Manifest>(*std::move(manifest));
  });
}

absl::Status Sources::CheckKnowsEveryName() const {
  if (tensor_count_ == catalog_.tensors().size()) return absl::OkStatus();
  return WithContext("what is left of that version is not all of it", Loss());
}

absl::Status Sources::Loss() const {
  if (!failure_.ok()) return failure_;
  return absl::AbortedError(instance_.loss().empty() ? "a publisher has retired it"
                                                     : instance_.loss());
}

std::vector<std::vector<const v1::Source*>> Sources::PublishersByLayout() const {
  std::vector<std::vector<const v1::Source*>> by_layout(catalog_.layout_count());
  for (const v1::Source& source : instance_.sources()) {
    const v1::Offer& offer = source.offer();
    const auto layout = layout_numbers_.find(ManifestOf(offer));
    if (!offer.replica() && !excluded_.contains(offer.id()) && layout != layout_numbers_.end())
      by_layout[layout->second].push_back(&source);
  }
  for (std::vector<const v1::Source*>& publishers : by_layout) {
    std::ranges::sort(publishers, {}, [](const v1::Source* each) { return each->offer().rank(); });
  }
  return by_layout;
}

absl::StatusOr<std::set<uint64_t>> Sources::AttachToAll(
    const std::vector<const v1::Source*>& sources, const WaitLimit& wait_limit) {
  std::set<uint64_t> layouts;
  CallWaiter calls(member_);
  for (const v1::Source* source : sources) {
    v1::PeerRequest request;  // Asks for no pieces.
    *request.mutable_checksum_shards()->mutable_pieces()->mutable_fetch() = AttachTo(*source);
    calls.Add(member_.MakeCall(request), source->member(), [&, source](const PeerCall& call) {
      if (!call.status().ok()) return NoteFailure(*source, call.status());
      layouts.insert(source->offer().layout());
    });
  }
  FERRY_RETURN_IF_ERROR(calls.AwaitAll(wait_limit, "", " has not said what it has"));
  return layouts;
}

absl::StatusOr<bool> Sources::PublishersHaveAll(const WaitLimit& wait_limit) {
  if (!complete_) return false;
  std::vector<const v1::Source*> publishers;
  for (const v1::Source& source : instance_.sources()) {
    if (!source.offer().replica()) publishers.push_back(&source);
  }
  FERRY_ASSIGN_OR_RETURN(const std::set<uint64_t> layouts, AttachToAll(publishers, wait_limit));
  return std::ranges::all_of(
      publishers, [&](const v1::Source* each) { return layouts.contains(each->offer().layout()); });
}

absl::Status Sources::HoldPublishers(const std::vector<Assignment>& assignments,
                                     const WaitLimit& wait_limit) {
  std::vector<const v1::Source*> publishers;
  for (const Assignment& each : assignments) {
    const v1::Offer& offer = each.source.offer();
    if (!offer.replica() && !attached_.contains(offer.id())) publishers.push_back(&each.source);
  }
  return AttachToAll(publishers, wait_limit).status();
}

absl::Status Sources::HoldAll(const std::vector<Assignment>& assignments,
                              const WaitLimit& wait_limit) {
  std::vector<const v1::Source*> held;
  for (const v1::Source* source : Usable()) {
    if (!source->offer().replica()) held.push_back(source);
  }
  for (const Assignment& each : assignments) {
    if (each.source.offer().replica()) held.push_back(&each.source);
  }
  return AttachToAll(held, wait_limit).status();
}

v1::FetchName Sources::AttachTo(const v1::Source& source) {
  attached_.try_emplace(source.offer().id(), source);
  v1::FetchName name;
  name.set_offer_id(source.offer().id());
  name.set_fetch_id(fetch_id_);
  return name;
}

v1::PeerRequest Sources::MakeEndRequest(uint64_t offer_id) const {
  v1::PeerRequest request;
  request.mutable_end_fetch()->mutable_fetch()->set_offer_id(offer_id);
  request.mutable_end_fetch()->mutable_fetch()->set_fetch_id(fetch_id_);
  return request;
}

std::shared_ptr<PeerCall> Sources::MakeConfirmCall(const v1::Source& source) const {
  if (!attached_.contains(source.offer().id())) return nullptr;
  v1::PeerRequest request = MakeEndRequest(source.offer().id());
  request.mutable_end_fetch()->set_goes_on(true);
  return member_.MakeCall(request);
}

void Sources::Detach() {
  for (const auto& [offer_id, source] : std::exchange(attached_, {})) {
    v1::PeerRequest request = MakeEndRequest(offer_id);
    request.mutable_end_fetch()->set_wants_changes(
        wanted_ == kOnAnyLink || (wanted_ == kOnSlowLinks && IsBehindSlowLink(source)));
    const ProgressEngine::Lock lock(*member_.engine);
    member_.port->Continue(*member_.MakeCall(request), source.member(), kDetachTimeout);
  }
}

// However fast a TCP link is, its bytes cost more CPU time than a sparse delta does.
bool Sources::IsBehindSlowLink(const v1::Source& source) const {
  const Transport transport = member_
                                  .With([&](const WorkerSession& session) REQUIRES_ENGINE {
                                    return session.rendezvous->TransportTo(source.member());
                                  })
                                  .value_or(Transport::kLocal);
  if (transport == Transport::kRdma) return !HasFastRdmaPort();
  return transport != Transport::kShm && transport != Transport::kLocal;
}

bool Sources::HasSlowLink() const {
  return std::ranges::any_of(instance_.sources(), [this](const v1::Source& source) {
    return !excluded_.contains(source.offer().id()) && IsBehindSlowLink(source);
  });
}

void Sources::ExcludeReplicas() {
  for (const v1::Source& source : instance_.sources()) {
    if (source.offer().replica()) Exclude(source.offer().id());
  }
}

void Sources::NoteFailure(const v1::Source& source, const absl::Status& status) {
  Exclude(source.offer().id());
  ++failures_;
  if (absl::IsUnavailable(status)) attached_.erase(source.offer().id());
  if (failure_.ok() || !source.offer().replica()) failure_ = status;
}

void Sources::ServeAs(uint64_t offer_id, uint64_t rank) {
  Exclude(offer_id);
  own_rank_ = rank;
}

// Readers that serve form a chain, each behind the last to come before it, so that every link
// carries one copy. The others spread over all who have the bytes already.
int64_t Sources::TierOf(const v1::Offer& offer) const {
  if (own_rank_ == 0) return offer.filling() ? 1 : 0;
  return offer.replica() && offer.rank() < own_rank_ ? -static_cast<int64_t>(offer.rank()) : 0;
}

std::vector<const v1::Source*> Sources::Usable() {
  std::vector<const v1::Source*> usable;
  for (const v1::Source& source : instance_.sources()) {
    const v1::Offer& offer = source.offer();
    const bool may_wait_for_us = own_rank_ != 0 && offer.filling() && offer.rank() > own_rank_;
    if (!excluded_.contains(offer.id()) && !may_wait_for_us) usable.push_back(&source);
  }
  std::shuffle(usable.begin(), usable.end(), std::minstd_rand(RandomId()));
  std::stable_sort(usable.begin(), usable.end(), [this](const auto* a, const auto* b) {
    return TierOf(a->offer()) < TierOf(b->offer());
  });
  return usable;
}

std::vector<Assignment> Sources::Assign(const std::vector<Target>& targets,
                                        const std::vector<Piece>& needed,
                                        std::vector<Piece>& uncovered,
                                        const std::function<bool(const v1::Source&)>& accept) {
  std::vector<Assignment> assignments;
  std::vector<PlanSource> choices;
  std::vector<size_t> chosen(catalog_.layout_count());
  for (const v1::Source* source : Usable()) {
    if (accept && !accept(*source)) continue;
    const auto layout = layout_numbers_.find(ManifestOf(source->offer()));
    if (layout == layout_numbers_.end() || ++chosen[layout->second] > kMaxSourcesOfOneLayout)
      continue;
    assignments.push_back({*source, {}});
    choices.push_back({layout->second, TierOf(source->offer())});
  }
  ReadPlan plan = MakeReadPlan(targets, needed, std::move(choices), catalog_.layout_count());
  for (size_t i = 0; i < assignments.size(); ++i)
    assignments[i].pieces = std::move(plan.by_source[i]);
  std::erase_if(assignments, [](const Assignment& each) { return each.pieces.empty(); });
  uncovered = std::move(plan.uncovered);
  return assignments;
}

absl::StatusOr<std::vector<Assignment>> Sources::AssignAll(const std::vector<Target>& targets) {
  std::vector<Piece> uncovered;
  std::vector<Assignment> assignments = Assign(targets, PiecesOf(targets), uncovered);
  if (!uncovered.empty()) return Loss();
  return assignments;
}

}  // namespace tensorferry
