#include "runtime/weights/fetch/fetch.h"

#include <algorithm>

#include "devices/blocking_ops.h"
#include "runtime/weights/fetch/patching.h"
#include "runtime/weights/publish/publishing.h"
#include "tensor/overlap.h"

namespace tensorferry {
namespace {

// Fewer bytes come whole sooner than a delta's second round trip.
constexpr uint64_t kMinSizeForDelta = 64 << 10;
// A shorter read says little about its link.
constexpr uint64_t kMinSizeForSpeed = 1 << 20;

}  // namespace

Fetch::Fetch(MemberContext member, ReadRequest request, FetchOptions options)
    : ReadTask("fetch", std::move(member), std::move(request)),
      options_(std::move(options)),
      replica_(options_.serve ? std::make_shared<OfferedVersion>() : nullptr) {}

void Fetch::OnEnd(const absl::Status& status) {
  passed_on_.reset();
  delta_.reset();
  if (status.ok()) return;
  if (replica_ != nullptr) Retire(member_, replica_, {Now()});
  result_ = {};
}

absl::Status Fetch::Read(Sources& sources, const WaitLimit& wait_limit) {
  const uint64_t instance = sources.instance().id();
  result_.version = sources.instance().version();
  result_.meta = sources.instance().meta();
  result_.structures = sources.structures().list();
  result_.run = sources.instance().stamp().run();
  FERRY_ASSIGN_OR_RETURN(memory_, FindFetchedMemory());

  Replicas overlapping;
  bool may_patch = false;
  if (request_.out) {
    absl::StatusOr<Replicas> found = ReplicasIn(member_, *request_.out);
    // A patch would spoil what this worker has published there, until the repair.
    may_patch = found.ok();
    if (!may_patch) found = ReplicasIn(member_, *request_.out, instance);
    FERRY_ASSIGN_OR_RETURN(overlapping, std::move(found));
  }
  FERRY_ASSIGN_OR_RETURN(const Replicas kept, ReplicasToKeep(sources, overlapping, wait_limit));
  for (const auto& replica : overlapping) sources.Exclude(replica->offer.id());
  FetchProblems problems;
  FERRY_ASSIGN_OR_RETURN(const std::vector<Target> targets, ChooseTargets(sources, kept, problems));
  FERRY_ASSIGN_OR_RETURN(std::vector<Assignment> assignments,
                         Plan(sources, targets, problems, wait_limit));
  if (may_patch) ChooseBase(sources, targets);
  const size_t failures = sources.failures();
  if (!overlapping.empty() || !request_.earlier_work.empty() || base_) {
    FERRY_RETURN_IF_ERROR(sources.HoldPublishers(assignments, wait_limit));
  }
  if (sources.failures() > failures) {
    FERRY_ASSIGN_OR_RETURN(assignments, sources.AssignAll(targets));
  }

  RetireReplicas(member_, overlapping, wait_limit);
  FERRY_RETURN_IF_ERROR(AwaitEarlierWork(request_.earlier_work, wait_limit));
  if (replica_ != nullptr) {
    FERRY_RETURN_IF_ERROR(Serve(sources, targets, wait_limit));
    FERRY_ASSIGN_OR_RETURN(assignments, sources.AssignAll(targets));
  }
  FERRY_RETURN_IF_ERROR(Fill(sources, targets, std::move(assignments), wait_limit));
  sources.Detach();
  for (const Target& target : targets) {
    const internal::MemoryGuard* guard = target.shard.view.guard;
    if (guard != nullptr) FERRY_RETURN_IF_ERROR(guard->Check());
  }
  memory_->Remember(targets, {instance, result_.run, delta_});
  if (replica_ != nullptr) FinishServing(kept, wait_limit);
  Report(sources, replica_ != nullptr ? replica_->offer.id() : 0);
  return absl::OkStatus();
}

void Fetch::ChooseBase(Sources& sources, const std::vector<Target>& targets) {
  const uint64_t instance = sources.instance().id();
  const uint64_t size = SizeToFill(targets);
  if (options_.compare) {
    base_ = {{instance, result_.run}, std::vector(targets.size(), true)};
    return;
  }
  // A delta passes through host memory.
  if (!options_.delta || size < kMinSizeForDelta || !member_.AllowsStaging()) return;
  sources.WantChanges(Sources::kOnSlowLinks);
  if (!sources.HasSlowLink()) return;
  base_ = memory_->FindBase(targets, result_.run);
  if (!base_ || replica_ == nullptr) return;
  delta_ = base_->version.delta.lock();
  if (base_->version.instance != instance)
    delta_ = passed_on_ = std::make_shared<ReceivedDelta>(base_->version.instance, delta_, size);
  replica_->delta = delta_;
}

absl::Status Fetch::Fill(Sources& sources, const std::vector<Target>& targets,
                         std::vector<Assignment> assignments, const WaitLimit& wait_limit) {
  FetchProgress* const progress = options_.progress.get();
  if (progress != nullptr) {
    progress->done = 0;
    progress->total = SizeToFill(targets);
  }
  Patching patching(member_, targets, replica_.get(), passed_on_.get(), progress);
  std::vector<Piece> unassigned;
  if (base_) {
    const double link_speed = options_.compare ? 0 : memory_->link_speed.load();
    FERRY_ASSIGN_OR_RETURN(result_.bytes_received,
                           patching.Run(sources, *base_, link_speed, wait_limit));
    if (passed_on_ != nullptr) passed_on_->Trim(/*is_complete=*/true);
    std::vector<Piece> whole = patching.TakeWhole();
    SortByName(whole, targets);
    // Some pieces got no patch because a fast link has them, so they must not go to a slow one.
    assignments = sources.Assign(targets, whole, unassigned, [&](const v1::Source& source) {
      return !sources.serves() && !sources.IsBehindSlowLink(source);
    });
  }
  const Instant start = Now();
  PieceReader reader(member_, sources, targets, replica_.get(), progress);
  FERRY_RETURN_IF_ERROR(reader.Read(std::move(assignments), std::move(unassigned), wait_limit));
  if (reader.bytes_received() >= kMinSizeForSpeed) {
    memory_->link_speed = static_cast<double>(reader.bytes_received()) /
                          std::chrono::duration<double>(Now() - start).count();
  }
  FERRY_ASSIGN_OR_RETURN(const uint64_t again, VerifyRepairs(member_, sources, targets,
                                                             patching.TakeRepairs(), wait_limit));
  result_.bytes_received += reader.bytes_received() + again;
  return absl::OkStatus();
}

// Without its publishers, this worker's copy of a version may be the last. If two readers each
// relied on the other's copy, they would retire both.
absl::StatusOr<Replicas> Fetch::ReplicasToKeep(Sources& sources, Replicas& overlapping,
                                               const WaitLimit& wait_limit) {
  const auto same =
      std::partition(overlapping.begin(), overlapping.end(), [&](const auto& replica) {
        return replica->instance_id != sources.instance().id() || replica->retiring();
      });
  if (same == overlapping.end()) return Replicas();
  FERRY_ASSIGN_OR_RETURN(const bool replaceable, sources.PublishersHaveAll(wait_limit));
  if (replaceable) return Replicas();
  Replicas kept(same, overlapping.end());
  overlapping.erase(same, overlapping.end());
  return kept;
}

absl::Status Fetch::MarkInPlace(std::vector<Target>& targets, OfferedVersion& replica) const {
  const std::vector<LocalShard>& shards = replica.shards();
  absl::flat_hash_map<std::pair<absl::string_view, const void*>, uint32_t> places;
  for (uint32_t i = 0; i < shards.size(); ++i) {
    places[{shards[i].spec.name, shards[i].view.data}] = i;
  }
  const Footprint served = FootprintOfExtents(shards);
  std::vector<uint32_t> reused;
  for (Target& target : targets) {
    if (!served.Touches(target.shard.extent)) continue;
    const auto found = places.find({target.shard.spec.name, target.shard.view.data});
    if (found == places.end() || !HaveSameLayout(shards[found->second], target.shard)) {
      return Error(absl::StatusCode::kFailedPrecondition, "its publishers have gone, and ",
                   Quoted(target.shard.spec.name),
                   " would overwrite what this worker serves of it; fetch it into other memory");
    }
    target.in_place = true;
    reused.push_back(found->second);
  }
  return member_.With([&](const WorkerSession&) REQUIRES_ENGINE {
    if (replica.retiring()) return absl::AbortedError("this worker has retired the last of it");
    if (!replica.watched()) {
      return absl::FailedPreconditionError("another fetch is still filling that memory");
    }
    for (uint32_t place : reused) {
      FERRY_RETURN_IF_ERROR(WithContext("only this worker has it", replica.CheckUnchanged(place)));
    }
    return absl::OkStatus();
  });
}

void Fetch::FinishServing(const Replicas& kept, const WaitLimit& wait_limit) const {
  replica_->WatchForChanges(engine());
  // A reader that polls would otherwise gather a publication with each fetch.
  for (const std::shared_ptr<OfferedVersion>& old : kept) {
    if (std::ranges::equal(old->shards(), replica_->shards(), [](const auto& a, const auto& b) {
          return a.view.data == b.view.data && HaveSameLayout(a, b);
        })) {
      RetireReplicas(member_, {old}, wait_limit);
    }
  }
}

absl::StatusOr<std::vector<Target>> Fetch::ChooseTargets(const Sources& sources,
                                                         const Replicas& kept,
                                                         FetchProblems& problems) {
  const TensorCatalog& catalog = sources.catalog();
  if (request_.out) {
    std::vector<Target> targets =
        FitTargets(*std::move(request_.out), catalog, options_.cast, problems);
    if (!problems.ToStatus().ok()) return targets;
    for (const auto& replica : kept) FERRY_RETURN_IF_ERROR(MarkInPlace(targets, *replica));
    return targets;
  }
  FERRY_RETURN_IF_ERROR(sources.CheckKnowsEveryName());
  std::vector<Target> targets = WholeTargets(catalog, Ties::kShared, problems);
  FERRY_RETURN_IF_ERROR(problems.ToStatus());
  // Before planning, which takes memory in proportion.
  FERRY_ASSIGN_OR_RETURN(std::vector<Tensor> tensors,
                         AllocateTargets(targets, request_.device, request_.allocation_limit));
  result_.tensors = NameTensors(std::move(tensors), targets, catalog);
  return targets;
}

absl::Status Fetch::Serve(Sources& sources, const std::vector<Target>& targets,
                          const WaitLimit& wait_limit) {
  auto [shards, target_of_shard] = ServableShards(targets, sources.catalog());
  replica_->SetStructures(sources.structures());
  FERRY_RETURN_IF_ERROR(replica_->SetShards(std::move(shards), {}));
  FillState state;
  for (const Target& target : targets) state.AddTarget(target.Parts());
  replica_->AwaitFilling(std::move(target_of_shard), std::move(state));
  replica_->memory = std::make_shared<decltype(result_.tensors)>(result_.tensors);
  const v1::Edition& instance = sources.instance();
  v1::Offer& offer = replica_->offer;
  offer.set_name(request_.name);
  offer.set_version(instance.version());
  offer.set_publishers(instance.publishers());
  offer.set_meta(instance.meta());
  offer.set_edition(instance.id());
  *offer.mutable_stamp() = instance.stamp();
  offer.set_replica(true);
  offer.set_borrowed(true);
  offer.set_filling(true);
  offer.set_tensor_count(sources.CountTensors());
  FERRY_ASSIGN_OR_RETURN(const uint64_t rank, Offer(member_, replica_, wait_limit));
  sources.ServeAs(offer.id(), rank);
  // Readers that began at the same moment learn of each other only now.
  return sources.Refresh(wait_limit);
}

}  // namespace tensorferry
