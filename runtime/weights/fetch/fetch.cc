#include "runtime/weights/fetch/fetch.h"

#include <algorithm>

#include "runtime/weights/fetch/consistency_check.h"
#include "runtime/weights/fetch/piece_reader.h"
#include "runtime/weights/fetch/targets.h"
#include "runtime/weights/publish/publishing.h"
#include "tensor/overlap.h"

namespace tensorferry {
namespace {

// How long a fetch waits for the readers of a replica that it is about to overwrite.
constexpr Nanos kReplicaDrain = std::chrono::seconds(5);

}  // namespace

Fetch::Fetch(MemberContext member, FetchRequest request)
    : Completion(member.engine),
      member_(std::move(member)),
      request_(std::move(request)),
      replica_(request_.options.serve ? std::make_shared<OfferedVersion>() : nullptr) {
  member_.may_poll = false;
}

void Fetch::Interrupt(const absl::Status& status, const absl::Status& /*for_peer*/) {
  if (done()) return;
  interruption_.Update(status);
  interrupted_.request_stop();
}

void Fetch::Run() {
  const Instant begin = Now();
  absl::Status status = Transfer({request_.deadline, interrupted_.get_token()});
  if (!status.ok()) {
    if (replica_ != nullptr) Retire(member_, replica_, {Now()});
    result_ = {};
  }
  const ProgressEngine::Lock lock(engine());
  if (!status.ok() && !interruption_.ok()) status = interruption_;
  engine().timeline().AddSince(begin, Activity::kFetch, request_.name, request_.session, status,
                               request_.options.version.value_or(0));
  Conclude(InContext(status));
}

absl::Status Fetch::InContext(const absl::Status& status) const {
  const std::optional<int64_t>& version = request_.options.version;
  return WithContext(absl::StrCat("fetch ", Quoted(request_.name),
                                  version ? absl::StrCat(" version ", *version) : "",
                                  " in session ", Quoted(request_.session)),
                     status);
}

absl::Status Fetch::Transfer(const WaitLimit& wait_limit) {
  FERRY_ASSIGN_OR_RETURN(Manifests known,
                         member_.With([&](const WorkerSession& session) REQUIRES_ENGINE {
                           return session.publications->KnownManifests(request_.name);
                         }));
  Sources sources(member_, request_.name, std::move(known));
  FERRY_RETURN_IF_ERROR(sources.Find(request_.options.version, wait_limit));
  request_.options.version = result_.version = sources.instance().version();
  result_.meta = sources.instance().meta();
  result_.run = sources.instance().stamp().run();

  FERRY_ASSIGN_OR_RETURN(Versions overlapping, OverlappingReplicas(sources.instance().id()));
  FERRY_ASSIGN_OR_RETURN(const Versions kept, ReplicasToKeep(sources, overlapping, wait_limit));
  for (const auto& replica : overlapping) sources.Exclude(replica->offer.id());
  std::vector<Assignment> assignments;
  FERRY_ASSIGN_OR_RETURN(const std::vector<Target> targets,
                         ChooseTargets(sources, kept, assignments));
  const auto assign_again = [&] {
    std::vector<Piece> uncovered;
    assignments = sources.Assign(targets, PiecesOf(targets), uncovered);
    return uncovered.empty() ? absl::OkStatus() : sources.Loss();
  };
  const size_t failures = sources.failures();
  FERRY_RETURN_IF_ERROR(CompareOverlaps(member_, sources, targets, assignments, wait_limit));
  FERRY_RETURN_IF_ERROR(CompareTiedTensors(member_, sources, targets, wait_limit));
  if (!overlapping.empty() || !request_.earlier_work.empty()) {
    FERRY_RETURN_IF_ERROR(sources.HoldPublishers(assignments, wait_limit));
  }
  if (sources.failures() > failures) FERRY_RETURN_IF_ERROR(assign_again());

  const WaitLimit drain{std::min(wait_limit.deadline, Now() + kReplicaDrain), wait_limit.cancel};
  for (const auto& replica : overlapping) Retire(member_, replica, drain);
  FERRY_RETURN_IF_ERROR(AwaitEarlierWork(request_.earlier_work, wait_limit));
  if (replica_ != nullptr) {
    FERRY_RETURN_IF_ERROR(Serve(sources, targets, wait_limit));
    FERRY_RETURN_IF_ERROR(assign_again());
  }
  FERRY_RETURN_IF_ERROR(
      PieceReader(member_, sources, targets, replica_.get(), request_.options.progress.get())
          .Read(std::move(assignments), wait_limit));
  for (const Target& target : targets) {
    const internal::MemoryGuard* guard = target.shard.view.guard;
    if (guard != nullptr) FERRY_RETURN_IF_ERROR(guard->Check());
  }
  if (replica_ != nullptr) FinishServing(kept, wait_limit);
  Report(sources);
  return absl::OkStatus();
}

// Without its publishers, this worker's copy of a version may be the last. If two readers each
// relied on the other's copy, they would retire both.
absl::StatusOr<Fetch::Versions> Fetch::ReplicasToKeep(Sources& sources, Versions& overlapping,
                                                      const WaitLimit& wait_limit) {
  const auto same =
      std::partition(overlapping.begin(), overlapping.end(), [&](const auto& replica) {
        return replica->instance_id != sources.instance().id() || replica->retiring();
      });
  if (same == overlapping.end()) return Versions();
  FERRY_ASSIGN_OR_RETURN(const bool replaceable, sources.PublishersHaveAll(wait_limit));
  if (replaceable) return Versions();
  Versions kept(same, overlapping.end());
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

void Fetch::FinishServing(const Versions& kept, const WaitLimit& wait_limit) const {
  replica_->WatchForChanges(engine());
  // A reader that polls would otherwise gather a publication with each fetch.
  for (const std::shared_ptr<OfferedVersion>& old : kept) {
    if (std::ranges::equal(old->shards(), replica_->shards(), [](const auto& a, const auto& b) {
          return a.view.data == b.view.data && HaveSameLayout(a, b);
        })) {
      Retire(member_, old,
             {std::min(wait_limit.deadline, Now() + kReplicaDrain), wait_limit.cancel});
    }
  }
}

absl::StatusOr<Fetch::Versions> Fetch::OverlappingReplicas(uint64_t instance) const {
  FERRY_ASSIGN_OR_RETURN(Versions offered,
                         member_.With([&](const WorkerSession& session) REQUIRES_ENGINE {
                           return request_.out ? session.publications->List() : Versions();
                         }));
  if (offered.empty() || !request_.out) return offered;
  const Footprint written = FootprintOfExtents(*request_.out);
  std::erase_if(offered, [&](const auto& version) {
    // A publisher may gather the rest of its version around its own shards.
    if (!version->offer.replica() && version->instance_id == instance) return true;
    return std::none_of(version->shards().begin(), version->shards().end(),
                        [&](const LocalShard& shard) { return written.Touches(shard.extent); });
  });
  for (const auto& version : offered) {
    if (version->offer.replica()) continue;
    return Error(absl::StatusCode::kFailedPrecondition, "this worker has published that memory as ",
                 Quoted(version->offer.name()), " version ", version->offer.version(),
                 "; retire it first");
  }
  return offered;
}

absl::StatusOr<std::vector<Target>> Fetch::ChooseTargets(Sources& sources, const Versions& kept,
                                                         std::vector<Assignment>& assignments) {
  const TensorCatalog& catalog = sources.catalog();
  const bool allocates = !request_.out;
  FetchProblems problems;
  std::vector<Target> targets =
      allocates ? WholeTargets(catalog, problems)
                : FitTargets(*std::move(request_.out), catalog, request_.options.cast, problems);
  if (allocates && !sources.KnowsEveryName()) {
    return WithContext("what is left of that version is not all of it", sources.Loss());
  }
  // Before planning, which takes memory in proportion.
  if (allocates) {
    FERRY_RETURN_IF_ERROR(problems.ToStatus());
    FERRY_ASSIGN_OR_RETURN(result_.tensors, AllocateTargets(targets, catalog, request_.device,
                                                            request_.allocation_limit));
  }
  if (problems.ToStatus().ok()) {
    for (const auto& replica : kept) FERRY_RETURN_IF_ERROR(MarkInPlace(targets, *replica));
  }
  std::vector<Piece> uncovered;
  assignments = sources.Assign(targets, PiecesOf(targets), uncovered);
  problems.AddUncovered(targets, uncovered);
  absl::Status status = problems.ToStatus();
  if (status.ok()) return targets;
  if (!sources.complete() && problems.only_gaps()) {
    return WithContext(
        absl::StrCat("what is left of that version is not enough (", status.message(), ")"),
        sources.Loss());
  }
  if (uncovered.empty() || sources.instance().publishers() > 1) return status;
  return WithMessage(status,
                     absl::StrCat(status.message(), " (it was published with publishers=1)"));
}

absl::Status Fetch::Serve(Sources& sources, const std::vector<Target>& targets,
                          const WaitLimit& wait_limit) {
  auto [shards, target_of_shard] = ServableShards(targets, sources.catalog());
  FERRY_RETURN_IF_ERROR(replica_->SetShards(std::move(shards), {}));
  replica_->AwaitFilling(std::move(target_of_shard));
  for (uint32_t i = 0; i < targets.size(); ++i) {
    if (!targets[i].in_place) continue;
    const ProgressEngine::Lock lock(engine());
    replica_->NoteFilled(i, targets[i].shard.spec.box);
  }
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

void Fetch::Report(const Sources& sources) const {
  v1::Receipt receipt;
  receipt.set_name(request_.name);
  receipt.set_version(result_.version);
  receipt.set_edition(sources.instance().id());
  receipt.set_publishers(sources.instance().publishers());
  *receipt.mutable_stamp() = sources.instance().stamp();
  const auto note = [&](const WorkerSession& session) REQUIRES_ENGINE {
    session.publications->RememberManifests(request_.name, sources.manifests());
    member_.directory.NoteFetched(member_.handle, receipt,
                                  replica_ != nullptr ? replica_->offer.id() : 0);
    return absl::OkStatus();
  };
  member_.With(note).IgnoreError();
  member_.directory.Flush(member_.handle, interrupted_.get_token());
}

}  // namespace tensorferry
