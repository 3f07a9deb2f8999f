#include "control/sessions/session_table.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// In a large session, changes in quick succession are batched. Notifying every member of each would
// take a million calls when a thousand join at once.
constexpr size_t kMinFollowersToPace = 32;
constexpr Nanos kPaceForEachFollower = std::chrono::milliseconds(1);
constexpr Nanos kSlowestPaceOfDeaths = std::chrono::milliseconds(400);

absl::Status UnknownSession(absl::StatusCode code, const std::string& name) {
  return Error(code, "there is no session ", Quoted(name),
               ": it was closed or collected, or the master may have restarted");
}

}  // namespace

SessionTable::SessionTable(WorkerRegistry& registry) : registry_(registry) {
  registry.set_on_removed(std::bind_front(&SessionTable::OnWorkerRemoved, this));
  registry.notifier().set_composer([this](uint64_t incarnation, uint64_t member_id) {
    return memberships_.at({incarnation, member_id})->ComposeFor(member_id);
  });
}

void SessionTable::Restore(std::unique_ptr<Journal> journal, const Transaction& stored,
                           Instant now) {
  now_ = now;
  journal_ = std::move(journal);
  for (const SessionChange& change : stored.changes) {
    for (const v1::StoredMember& member : change.members) {
      v1::Worker worker = member.member().worker();
      *worker.mutable_devices() = member.devices();
      registry_.Restore({worker, member.key(), member.ops()}, now);
    }
  }
  Apply(stored);
  for (auto& [name, record] : records_) record.ForgetHistory();
}

absl::StatusOr<const SessionRecord*> SessionTable::Find(const std::string& name,
                                                        uint64_t id) const {
  const auto found = records_.find(name);
  if (found != records_.end() && (id == 0 || id == found->second.id())) return &found->second;
  return UnknownSession(absl::StatusCode::kAborted, name);
}

const SessionRecord* SessionTable::SessionOf(uint64_t incarnation, uint64_t member_id) const {
  const auto found = memberships_.find({incarnation, member_id});
  return found == memberships_.end() ? nullptr : found->second;
}

absl::StatusOr<const SessionRecord*> SessionTable::SessionOfCaller(const v1::Caller& caller,
                                                                   uint64_t member_id) const {
  const absl::Status known = registry_.Find(caller).status();
  if (!known.ok()) return absl::IsNotFound(known) ? absl::AbortedError(known.message()) : known;
  if (const SessionRecord* session = SessionOf(caller.incarnation(), member_id)) return session;
  return absl::AbortedError("this worker is no longer in the session");
}

absl::StatusOr<std::map<WorkerName, const v1::Worker*>> SessionTable::ListWorkers(
    const std::string& session) const {
  std::map<WorkerName, const v1::Worker*> workers;
  if (session.empty()) {
    for (const WorkerRegistry::Entry* entry : registry_.List())
      workers[entry->name] = &entry->worker;
    return workers;
  }
  if (!records_.contains(session))
    return UnknownSession(absl::StatusCode::kInvalidArgument, session);
  for (const auto& [id, member] : records_.at(session).members()) {
    workers[member.parsed_name] = &member.stored.member().worker();
  }
  return workers;
}

absl::StatusOr<SessionTable::Notified> SessionTable::Commit(const Transaction& transaction) {
  if (absl::Status status = journal_ ? journal_->Write(transaction) : absl::OkStatus();
      !status.ok()) {
    Log(LogLevel::kError, "a change was refused: ", status.message());
    return WithContext("the master changed nothing", status);
  }
  return Apply(transaction);
}

SessionTable::Notified SessionTable::Force(const Transaction& transaction) {
  if (journal_) journal_->WriteEventually(transaction);
  return Apply(transaction);
}

SessionTable::Notified SessionTable::Apply(const Transaction& transaction) {
  Notified notified;
  for (const SessionChange& change : transaction.changes) Apply(change, notified);
  return notified;
}

void SessionTable::Apply(const SessionChange& change, Notified& notified) {
  if (change.created) {
    by_id_[change.session_id] =
        &records_.try_emplace(change.created->name(), *change.created, now_).first->second;
  }
  SessionRecord& record = *by_id_.at(change.session_id);
  if (record.held()) record.last_held = now_;
  if (change.ended) {
    for (const DepartureObserver& observer : observers_) observer(record, "", *change.ended);
    for (const auto& [id, member] : record.members()) {
      notified.push_back(member.incarnation());
      EndMembership(member, *change.ended);
    }
    by_id_.erase(record.id());
    records_.erase(std::string(record.name()));
    return;
  }
  if (const auto& departure = change.departure) {
    const SessionRecord::Member& member = record.members().at(departure->member_id);
    const char* how = departure->died ? "died: " : "left the session: ";
    for (const DepartureObserver& observer : observers_)
      observer(record, member.name(), how + departure->reason);
    EndMembership(member, "this worker left the session");
  }
  const bool is_new_version = change.version != record.version();
  record.Apply(change);
  record.AddNodes(change);

  const size_t followers = record.followers().size();
  Nanos pace = followers < kMinFollowersToPace
                   ? Nanos()
                   : kPaceForEachFollower * static_cast<int64_t>(followers);
  if (change.departure && change.departure->died) pace = std::min(pace, kSlowestPaceOfDeaths);
  const auto notify = [&](uint64_t member_id, Nanos delay) {
    notified.push_back(record.members().at(member_id).incarnation());
    registry_.notifier().NotifyChanged(notified.back(), member_id, delay);
  };
  for (const v1::StoredMember& stored : change.members) {
    memberships_[{stored.member().worker().incarnation(), stored.member().id()}] = &record;
    notify(stored.member().id(), {});
  }
  if (!is_new_version) return;
  for (uint64_t follower : record.followers()) {
    if (record.members().at(follower).joined_version() != change.version) notify(follower, pace);
  }
}

void SessionTable::EndMembership(const SessionRecord::Member& member, const std::string& reason) {
  memberships_.erase({member.incarnation(), member.id()});
  registry_.notifier().NotifyEnded(member.incarnation(), member.id(), reason);
}

SessionTable::Notified SessionTable::Depart(const SessionRecord& record,
                                            SessionChange::Departure departure) {
  if (departure.died && record.config().fail_fast()) {
    return Force({{Ending(record, absl::StrCat("the session is fail-fast, and ",
                                               record.members().at(departure.member_id).name(),
                                               " died: ", departure.reason))}});
  }
  return Force({{{.session_id = record.id(),
                  .version = record.version() + 1,
                  .departure = std::move(departure)}}});
}

SessionTable::Notified SessionTable::ApplyLeaving(
    uint64_t incarnation, const google::protobuf::RepeatedPtrField<v1::Leaving>& left) {
  Notified all;
  for (const v1::Leaving& leaving : left) {
    const SessionRecord* record = SessionOf(incarnation, leaving.member_id());
    if (record == nullptr) continue;
    const Notified notified =
        Depart(*record, {leaving.member_id(), /*died=*/false,
                         Printable(leaving.reason().substr(0, kMaxLeavingReasonSize))});
    all.insert(all.end(), notified.begin(), notified.end());
  }
  return all;
}

void SessionTable::OnWorkerRemoved(uint64_t incarnation, bool died, const std::string& reason) {
  while (true) {
    const auto next = memberships_.lower_bound({incarnation, 0});
    if (next == memberships_.end() || next->first.first != incarnation) return;
    Depart(*next->second, {next->first.second, died, reason});
  }
}

void SessionTable::OnHeartbeat(const v1::HeartbeatRequest& heartbeat) {
  const uint64_t incarnation = heartbeat.caller().incarnation();
  ApplyLeaving(incarnation, heartbeat.left());
  for (const v1::Standing& standing : heartbeat.standings()) Acknowledge(incarnation, standing);
}

void SessionTable::AddStepReports(const v1::Caller& caller, const StepReports& reports) {
  if (reports.empty() || !registry_.Find(caller).ok()) return;
  for (const v1::StepReport& report : reports) {
    const auto found = memberships_.find({caller.incarnation(), report.member_id()});
    if (found != memberships_.end()) found->second->steps.Add(report);
  }
}

void SessionTable::Acknowledge(uint64_t incarnation, const v1::Standing& standing) {
  const auto found = memberships_.find({incarnation, standing.member_id()});
  if (found == memberships_.end()) {
    return registry_.notifier().NotifyEnded(
        incarnation, standing.member_id(),
        "the session ended, or went on without this worker, around a restart of the master");
  }
  SessionRecord& record = *found->second;
  // An earlier master got further than it could store. Versions must not repeat.
  if (standing.version() > record.version()) {
    Force({{{record.id(), standing.version() + 1}}});
  }
  if (record.Acknowledge(standing))
    registry_.notifier().NotifyChanged(incarnation, standing.member_id());
}

v1::RenewSessionsResponse SessionTable::Renew(const v1::RenewSessionsRequest& request,
                                              Instant now) {
  v1::RenewSessionsResponse response;
  for (const auto& [name, id] : request.ids()) {
    if (Find(name, id).ok()) {
      records_.at(name).last_held = now;
    } else {
      response.add_unknown_ids(id);
    }
  }
  return response;
}

void SessionTable::Tick(Instant now) {
  // While the master itself was suspended, no client could renew.
  const Nanos gap = now - std::exchange(now_, now);
  if (journal_) journal_->Tick(now);
  for (auto next = records_.begin(); next != records_.end();) {
    SessionRecord& record = (next++)->second;
    if (gap > std::chrono::seconds(1)) record.last_held = std::min(now, record.last_held + gap);
    const absl::Duration lease = absl::Milliseconds(record.config().lease_ms());
    if (record.held() || now < After(lease, record.last_held)) continue;
    const std::string reason = absl::StrCat(
        "the session ", Quoted(record.name()), " was collected: nobody held it for its lease of ",
        absl::FormatDuration(lease),
        " (set by its option `lease` or the master's --session-lease)");
    Log(record.members().empty() ? LogLevel::kInfo : LogLevel::kWarning, reason);
    ++expired_;
    Force({{Ending(record, reason)}});
  }
}

}  // namespace tensorferry
