#include "control/sessions/barriers.h"

#include <algorithm>

#include "base/limits.h"
#include "control/master/request_log.h"
#include "control/sessions/session_config.h"

namespace tensorferry {
namespace {

std::string DescribeBarrierCount(uint32_t count) {
  return count == 0 ? "no count" : absl::StrCat("a count of ", count);
}

}  // namespace

Barriers::Barriers(SessionTable& table) : table_(table) {
  table.AddDepartureObserver(std::bind_front(&Barriers::OnDeparture, this));
}

absl::StatusOr<const SessionRecord*> Barriers::SessionOf(const v1::BarrierRequest& request) const {
  FERRY_RETURN_IF_ERROR(CheckBarrierName(request.name()));
  FERRY_RETURN_IF_ERROR(CheckCount("members to wait for", request.count(), kMaxWorkers));
  FERRY_ASSIGN_OR_RETURN(const SessionRecord* session,
                         table_.SessionOfCaller(request.caller(), request.member_id()));
  const SessionRecord::Member& member = session->members().at(request.member_id());
  if (member.IsOf(request.job())) return session;
  return Invalid(member.name(), " is not of the job ", Quoted(request.job()));
}

absl::Status Barriers::CheckCountAgrees(Barrier& barrier, const v1::BarrierRequest& request,
                                        Instant now) {
  if (barrier.count == request.count()) return absl::OkStatus();
  Expire(barrier, request.job(), now);
  for (const auto& [id, waiter] : barrier.waiters) {
    if (id == request.member_id()) continue;
    return Invalid("this call has ", DescribeBarrierCount(request.count()), ", but ",
                   barrier.session->members().at(id).name(), " waits there with ",
                   DescribeBarrierCount(barrier.count));
  }
  return absl::OkStatus();
}

void Barriers::Arrive(const v1::BarrierRequest& request, const RpcContext& rpc,
                      const Reply<v1::BarrierResponse>& reply) {
  const absl::StatusOr<const SessionRecord*> session = SessionOf(request);
  if (!session.ok()) return reply(session.status());
  const Key key{(*session)->id(), request.name(), request.job()};
  if (const absl::Status failure = TakeFailure(request.member_id(), key); !failure.ok())
    return reply(failure);
  Barrier& barrier = barriers_[key];
  if (const absl::Status status = CheckCountAgrees(barrier, request, rpc.now); !status.ok())
    return reply(status);
  barrier.count = request.count();
  // Only the last arrival checks the deadlines, which keeps a barrier's cost linear.
  const size_t expected =
      barrier.count > 0 ? barrier.count : (*session)->CountMembers(request.job());
  if (barrier.waiters.size() + 1 >= expected) Expire(barrier, request.job(), rpc.now);
  barrier.session = *session;
  barrier.gave_up.erase(request.member_id());
  const Waiter earlier =
      std::exchange(barrier.waiters[request.member_id()],
                    {RequestLog::Receipt(request), rpc.now, rpc.deadline, reply});
  if (earlier.reply) earlier.reply(absl::AbortedError("this worker came to the barrier again"));
  if (barrier.waiters.size() < expected) return;

  // Store the passing, or a member that retries after a restart would wait for the next round.
  Transaction passing;
  for (const auto& [id, waiter] : barrier.waiters) passing.requests.push_back(waiter.receipt);
  table_.Force(passing);
  const Barrier passed = std::move(barriers_.extract(key).mapped());
  for (const auto& [id, waiter] : passed.waiters) waiter.reply(v1::BarrierResponse());
}

void Barriers::Withdraw(const v1::BarrierRequest& request) {
  const absl::StatusOr<const SessionRecord*> session = SessionOf(request);
  if (!session.ok()) return;
  const auto barrier = barriers_.find({(*session)->id(), request.name(), request.job()});
  if (barrier == barriers_.end()) return;
  auto& waiters = barrier->second.waiters;
  const auto waiter = waiters.find(request.member_id());
  if (waiter == waiters.end() || waiter->second.receipt.id() != request.request_id()) return;
  waiters.extract(waiter).mapped().reply(absl::CancelledError("cancelled"));
}

void Barriers::KeepFailure(uint64_t member_id, const Key& key, const absl::Status& status) {
  TakeFailure(member_id, key).IgnoreError();
  auto& failures = pending_failures_[member_id];
  failures.emplace_back(key, status);
  if (failures.size() > kEndedNamesKept) failures.pop_front();
}

absl::Status Barriers::TakeFailure(uint64_t member_id, const Key& key) {
  const auto pending = pending_failures_.find(member_id);
  if (pending == pending_failures_.end()) return absl::OkStatus();
  auto& failures = pending->second;
  const auto found = std::ranges::find(failures, key, &std::pair<Key, absl::Status>::first);
  if (found == failures.end()) return absl::OkStatus();
  absl::Status failure = std::move(found->second);
  failures.erase(found);
  return failure;
}

void Barriers::OnDeparture(const SessionRecord& session, const std::string& who,
                           const std::string& how) {
  const SessionRecord::Member* gone = session.FindByName(who);
  const absl::Status status = gone == nullptr
                                  ? absl::AbortedError(how)
                                  : Error(absl::StatusCode::kUnavailable, who, " ", how);
  auto next = barriers_.lower_bound({session.id(), "", ""});
  while (next != barriers_.end() && std::get<0>(next->first) == session.id()) {
    const auto entry = next++;
    const std::string& job = std::get<2>(entry->first);
    const Barrier& barrier = entry->second;
    if (gone != nullptr && !gone->IsOf(job)) continue;
    // With members to spare, the barrier needs only those that have come.
    const bool has_spares = barrier.count > 0 && session.CountMembers(job) > barrier.count;
    if (has_spares && gone != nullptr && !barrier.waiters.contains(gone->id())) continue;
    for (const auto& [id, waiter] : barrier.waiters) waiter.reply(status);
    for (const auto& [id, member] : session.members()) {
      if (barrier.waiters.empty() || barrier.waiters.contains(id) || barrier.gave_up.contains(id))
        continue;
      if (member.IsOf(job)) KeepFailure(id, entry->first, status);
    }
    barriers_.erase(entry);
  }
  if (gone != nullptr) {
    pending_failures_.erase(gone->id());
  } else {
    for (const auto& [id, member] : session.members()) pending_failures_.erase(id);
  }
}

std::string Barriers::DescribeMissing(const Barrier& barrier, const std::string& job) {
  std::set<WorkerName> absent;
  std::set<WorkerName> gave_up;
  for (const auto& [id, member] : barrier.session->members()) {
    if (barrier.waiters.contains(id) || !member.IsOf(job)) continue;
    (barrier.gave_up.contains(id) ? gave_up : absent).insert(member.parsed_name);
  }
  std::vector<std::string> names;
  for (const WorkerName& name : absent.empty() ? gave_up : absent) names.push_back(name.ToString());
  std::string missing =
      (absent.empty() ? "these came and timed out: " : "still missing: ") + ListNames(names);
  if (barrier.count == 0) return missing;
  std::string text =
      absl::StrCat(barrier.waiters.size() + gave_up.size(), " of ", barrier.count, " have come");
  if (const size_t members = barrier.session->CountMembers(job); members < barrier.count)
    absl::StrAppend(&text, "; ", barrier.count - members, " more must join the session");
  if (!names.empty()) absl::StrAppend(&text, "; ", missing);
  return text;
}

void Barriers::Expire(Barrier& barrier, const std::string& job, Instant now) {
  std::optional<absl::Status> timed_out;
  for (auto next = barrier.waiters.begin(); next != barrier.waiters.end();) {
    const auto waiter = next++;
    if (now < waiter->second.deadline) continue;
    if (!timed_out) {
      timed_out =
          Error(absl::StatusCode::kDeadlineExceeded, "timed out; ", DescribeMissing(barrier, job));
    }
    barrier.gave_up.insert(waiter->first);
    barrier.waiters.extract(waiter).mapped().reply(*timed_out);
  }
}

void Barriers::AddWaits(WaitList& waits) const {
  for (const auto& entry : barriers_) {
    const Barrier& barrier = entry.second;
    std::string missing;
    for (const auto& waiter : barrier.waiters) {
      waits.Add(waiter.second.since, [&] {
        if (missing.empty()) missing = DescribeMissing(barrier, std::get<2>(entry.first));
        return WaitList::Description{barrier.session->members().at(waiter.first).name(),
                                     barrier.session->name(),
                                     "barrier " + Quoted(std::get<1>(entry.first)), missing};
      });
    }
  }
}

void Barriers::Tick(Instant now) {
  for (auto& [key, barrier] : barriers_) Expire(barrier, std::get<2>(key), now);
  std::erase_if(barriers_, [](const auto& entry) { return entry.second.waiters.empty(); });
}

void Barriers::Shutdown() {
  for (const auto& [key, barrier] : std::exchange(barriers_, {})) {
    for (const auto& [id, waiter] : barrier.waiters) waiter.reply(MasterStopping());
  }
}

}  // namespace tensorferry
