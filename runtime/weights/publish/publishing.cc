#include "runtime/weights/publish/publishing.h"

#include "base/text.h"
#include "runtime/weights/call_waiter.h"
#include "tensor/overlap.h"

namespace tensorferry {
namespace {

using Versions = std::vector<std::shared_ptr<OfferedVersion>>;

// How long the fetches of a displaced version may go on.
constexpr Nanos kGracePeriod = std::chrono::seconds(10);
// How long the master may take to notice a death that this worker has seen.
constexpr Nanos kUntilMasterKnows = std::chrono::seconds(10);

// Returns whether the signal was raised in time.
bool AwaitSignal(const MemberContext& member, Signal<bool>& signal, const WaitLimit& wait_limit) {
  using namespace std::chrono_literals;
  while (!signal.done()) {
    if (wait_limit.exhausted()) return false;
    if (!member.may_poll) {
      wait_limit.Pause(200us);
    } else {
      signal.Wait(TimeUntil(std::min(wait_limit.deadline, Now() + 10ms))).IgnoreError();
    }
  }
  return true;
}

bool IsUnreachable(const MemberContext& member, const std::string& peer,
                   const WaitLimit& wait_limit) {
  v1::PeerRequest request;
  request.mutable_describe_version();  // Names no offer, since any answer will do.
  bool unreachable = false;
  CallWaiter calls(member);
  calls.Add(member.MakeCall(request, "reach"), peer,
            [&](const PeerCall& call) { unreachable = absl::IsUnavailable(call.status()); });
  calls.AwaitAll(wait_limit, "", "").IgnoreError();
  return unreachable;
}

// Retries, since a restarted publisher may come before the master knows that the old one died.
absl::StatusOr<v1::Placement> RegisterOffer(const MemberContext& member, const v1::Offer& offer,
                                            const WaitLimit& wait_limit) {
  const WaitLimit retrying{std::min(wait_limit.deadline, Now() + kUntilMasterKnows),
                           wait_limit.cancel};
  for (Backoff backoff;;) {
    FERRY_ASSIGN_OR_RETURN(v1::Placement place,
                           member.directory.Offer(member.handle, offer, wait_limit));
    if (place.refusal().empty()) return place;
    member.directory.Flush(member.handle, member.stopping);
    if (place.holder().empty() || !IsUnreachable(member, place.holder(), retrying) ||
        !retrying.Pause(backoff.Next())) {
      return RemoteError(place.refusal_code(), place.refusal());
    }
  }
}

// Refuses new fetches, and tells the master at the next flush. The signal says when it is free.
std::shared_ptr<Signal<bool>> BeginRetiring(const MemberContext& member,
                                            const std::shared_ptr<OfferedVersion>& version,
                                            bool revokes) {
  auto free = std::make_shared<Signal<bool>>(member.engine);
  {
    const ProgressEngine::Lock lock(*member.engine);
    const absl::StatusOr<WorkerSession*> session = member.sessions.Find(member.handle);
    const bool is_first = !version->retiring();
    version->StopAdmitting();
    if (session.ok() && is_first) (*session)->publications->RemoveWhenFree(version);
    if (revokes) version->Revoke(Retired());
    version->WhenFree([free]() REQUIRES_ENGINE { free->Raise(true); });
  }
  version->retired.request_stop();
  member.directory.NoteRetired(member.handle, version->offer.id());
  return free;
}

// Waits for the name's displaced versions, so that at most one more than `keep` ever exists.
absl::Status MakeRoom(const MemberContext& member, const std::string& name,
                      const WaitLimit& wait_limit) {
  std::vector<std::pair<std::shared_ptr<OfferedVersion>, Instant>> displaced;
  FERRY_RETURN_IF_ERROR(member.With([&](const WorkerSession& session) REQUIRES_ENGINE {
    for (const auto& version : session.publications->ListPublished(name)) {
      if (version->grace_deadline) displaced.emplace_back(version, *version->grace_deadline);
    }
    return absl::OkStatus();
  }));
  for (const auto& [version, grace_deadline] : displaced) {
    const auto free = BeginRetiring(member, version, /*revokes=*/false);
    if (AwaitSignal(member, *free,
                    {std::min(grace_deadline, wait_limit.deadline), wait_limit.cancel}))
      continue;
    if (wait_limit.exhausted()) {
      return wait_limit.GaveUp(
          absl::StrCat("version ", version->offer.version(), " was still being fetched"));
    }
    Retire(member, version, {Now()});
  }
  return absl::OkStatus();
}

// Fails if another version of the name borrows this memory, which must then have changed under it.
absl::Status CheckNotBorrowed(const MemberContext& member, const v1::Offer& offer,
                              const std::vector<LocalShard>& shards) {
  const auto list = [](const WorkerSession& session)
                        REQUIRES_ENGINE { return session.publications->List(); };
  FERRY_ASSIGN_OR_RETURN(const Versions others, member.With(list));
  for (const std::shared_ptr<OfferedVersion>& other : others) {
    if (!other->offer.borrowed() || other->offer.name() != offer.name() ||
        other->offer.version() == offer.version()) {
      continue;
    }
    std::vector<StridedBytes> both;
    for (const auto* side : {&shards, &other->shards()}) {
      for (const LocalShard& shard : *side) both.push_back(shard.bytes());
    }
    const auto found = FindOverlap(
        both, [count = shards.size()](size_t i, size_t j) { return i < count && j >= count; });
    if (!found) continue;
    return Error(absl::StatusCode::kFailedPrecondition, "the memory of ",
                 Quoted(shards[found->first].spec.name), " is still published as version ",
                 other->offer.version(), "; retire that before changing it, or publish a copy");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<SnapshotMemory>> FindSnapshotMemory(const MemberContext& member,
                                                                   const std::string& name,
                                                                   const SnapshotWriter& writer,
                                                                   bool spare_newest,
                                                                   const WaitLimit& wait_limit) {
  FERRY_ASSIGN_OR_RETURN(auto memory,
                         member.With([&](const WorkerSession& session) REQUIRES_ENGINE {
                           return session.publications->TakeSpare(name, writer, spare_newest);
                         }));
  if (memory != nullptr && writer.Fits(*memory)) {
    FERRY_RETURN_IF_ERROR(memory->Vacate(wait_limit));
    return memory;
  }
  memory.reset();
  auto allocated = writer.Allocate();
  if (allocated.ok() || !spare_newest) return allocated;
  // A version without a delta is better than none.
  return FindSnapshotMemory(member, name, writer, /*spare_newest=*/false, wait_limit);
}

// Offers a snapshot, with the delta from the name's last one if that still exists.
absl::Status OfferSnapshot(const MemberContext& member,
                           const std::shared_ptr<OfferedVersion>& version,
                           const PublishRequest& request, const SnapshotOptions& options,
                           const WaitLimit& wait_limit) {
  const std::string& name = version->offer.name();
  const auto with_spares = [&](auto use) {
    return member.With([&](const WorkerSession& session)
                           REQUIRES_ENGINE { return use(session.publications->spares()); });
  };
  const auto is_wanted = [&](const SpareSnapshots& spares) {
    return options.delta && spares.AreDeltasWanted(name);
  };
  const SnapshotWriter writer(request.shards, options);
  FERRY_ASSIGN_OR_RETURN(const bool spare_newest, with_spares(is_wanted));
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<SnapshotMemory> memory,
                         FindSnapshotMemory(member, name, writer, spare_newest, wait_limit));
  FERRY_ASSIGN_OR_RETURN(std::vector<LocalShard> copies,
                         writer.Write(memory, request.earlier_work, wait_limit));
  version->snapshot = memory;
  FERRY_RETURN_IF_ERROR(version->SetShards(std::move(copies), memory->copies));
  if (!options.delta) return Offer(member, version, wait_limit).status();

  memory->SetContents(version->shared_shards());
  const std::shared_ptr<SnapshotContents> after = memory->contents;
  FERRY_ASSIGN_OR_RETURN(const auto before, with_spares([&](const SpareSnapshots& spares) {
                           return spares.Newest(name);
                         }));
  std::shared_ptr<SnapshotDelta> delta;
  if (before != nullptr)
    delta = std::make_shared<SnapshotDelta>(before, after, member.delta_threads, member.stopping);
  version->delta = after->delta = delta;
  FERRY_RETURN_IF_ERROR(Offer(member, version, wait_limit).status());
  after->instance = version->instance_id.load();
  const absl::StatusOr<bool> wanted = with_spares([&](SpareSnapshots& spares) {
    spares.SetNewest(name, after);
    return is_wanted(spares);
  });
  if (delta != nullptr && wanted.value_or(false)) delta->Start();
  return absl::OkStatus();
}

// Begins to retire the older versions of the name that `keep` has no room for.
void Displace(const MemberContext& member, const OfferedVersion& newest, std::optional<int> keep) {
  Versions displaced;
  const auto choose = [&](const WorkerSession& session) REQUIRES_ENGINE {
    const Versions published = session.publications->ListPublished(newest.offer.name());
    int held = 1;
    for (auto next = published.rbegin(); next != published.rend(); ++next) {
      OfferedVersion& version = **next;
      if (version.order >= newest.order || version.instance_id == 0 || version.retiring()) continue;
      // One with the same number is of an earlier run.
      const bool replaced = version.offer.version() == newest.offer.version();
      if (!replaced && (!keep || held++ < *keep)) continue;
      version.grace_deadline = Now() + kGracePeriod;
      displaced.push_back(*next);
    }
    return absl::OkStatus();
  };
  member.With(choose).IgnoreError();
  for (const std::shared_ptr<OfferedVersion>& version : displaced) {
    const bool overwritten =
        version->offer.borrowed() && version->offer.version() == newest.offer.version();
    BeginRetiring(member, version, /*revokes=*/overwritten);
  }
  member.directory.Flush(member.handle, member.stopping);
}

}  // namespace

absl::StatusOr<uint64_t> Offer(const MemberContext& member,
                               const std::shared_ptr<OfferedVersion>& version,
                               const WaitLimit& wait_limit) {
  version->delta_threads = member.delta_threads;
  FERRY_RETURN_IF_ERROR(member.With(
      [&](WorkerSession& session) REQUIRES_ENGINE { return session.publications->Add(version); }));
  const bool has_only_structures =
      version->offer.tensor_count() == 0 && version->offer.structures() != 0;
  if (version->offer.replica() && version->shards().empty() && !has_only_structures) {
    version->instance_id = version->offer.edition();
    version->run = version->offer.stamp().run();
    return 0;  // Listing an empty replica would make a retired version seem available.
  }
  FERRY_ASSIGN_OR_RETURN(const v1::Placement place,
                         RegisterOffer(member, version->offer, wait_limit));
  version->instance_id = place.edition();
  version->run = place.stamp().run();
  return place.rank();
}

absl::Status Publish(const MemberContext& member, const std::shared_ptr<OfferedVersion>& version,
                     PublishRequest request, const WaitLimit& wait_limit) {
  FERRY_RETURN_IF_ERROR(MakeRoom(member, version->offer.name(), wait_limit));
  if (request.snapshot) {
    FERRY_RETURN_IF_ERROR(OfferSnapshot(member, version, request, *request.snapshot, wait_limit));
  } else {
    FERRY_RETURN_IF_ERROR(CheckNotBorrowed(member, version->offer, request.shards));
    version->offer.set_borrowed(true);
    FERRY_RETURN_IF_ERROR(
        version->SetShards(std::move(request.shards), std::move(request.earlier_work)));
    version->WatchForChanges(*member.engine);
    FERRY_RETURN_IF_ERROR(Offer(member, version, wait_limit).status());
  }
  Displace(member, *version, request.keep);
  return absl::OkStatus();
}

void Retire(const MemberContext& member, const std::shared_ptr<OfferedVersion>& version,
            const WaitLimit& wait_limit) {
  const bool tells = !version->retiring();
  const auto free = BeginRetiring(member, version, /*revokes=*/wait_limit.exhausted());
  if (tells) member.directory.Flush(member.handle, member.stopping);
  if (AwaitSignal(member, *free, wait_limit)) return;
  {
    const ProgressEngine::Lock lock(*member.engine);
    version->Revoke(Retired());
  }
  AwaitSignal(member, *free, {});
}

}  // namespace tensorferry
