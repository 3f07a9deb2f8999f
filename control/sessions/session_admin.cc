#include "control/sessions/session_admin.h"

#include <algorithm>

#include "absl/strings/str_join.h"

#include "base/log.h"
#include "base/system.h"
#include "control/master/request_log.h"
#include "control/sessions/member_chooser.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// A frozen member delays a change by no more than this.
constexpr Nanos kConfirmationWait = 500ms;
constexpr Nanos kRetryEvery = 50ms;
constexpr Nanos kLogAbsenceEvery = 10s;

template <typename Strings>
absl::Status NothingMatches(const Strings& filters) {
  return Error(absl::StatusCode::kNotFound, "no registered worker has a device that matches ",
               Quoted(absl::StrJoin(filters, ", ")));
}

absl::Status NoAnswer(const std::string& purpose, const std::string& names) {
  return Error(absl::StatusCode::kDeadlineExceeded, purpose, " got no answer from ", names);
}

std::string Purpose(const std::string& session) { return "the session " + Quoted(session); }

uint64_t IncarnationOf(const v1::StoredMember& stored) {
  return stored.member().worker().incarnation();
}

}  // namespace

absl::Status SessionAdmin::CheckNew(const std::string& name) const {
  FERRY_RETURN_IF_ERROR(CheckSessionName(name));
  if (table_.Find(name).ok()) {
    return Error(absl::StatusCode::kAlreadyExists, Purpose(name), " already exists");
  }
  if (table_.records().size() < max_sessions_) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "the master has its limit of ", max_sessions_,
               " sessions; close some, or raise --max-sessions");
}

absl::StatusOr<const SessionRecord*> SessionAdmin::FindExtended(
    const v1::ExtendSessionRequest& request) const {
  FERRY_ASSIGN_OR_RETURN(const SessionRecord* record, table_.Find(request.name(), request.id()));
  if (request.id() != 0 || record->version() == request.version()) return record;
  return Error(absl::StatusCode::kAborted, Purpose(request.name()), " is at version ",
               record->version(), ", not ", request.version());
}

SessionChange SessionAdmin::NewSession(const std::string& name,
                                       const v1::SessionConfig& config) const {
  SessionChange change{RandomId(), 1, v1::StoredSession()};
  change.created->set_name(name);
  change.created->set_id(change.session_id);
  *change.created->mutable_config() = config;
  if (config.lease_ms() <= 0) {
    change.created->mutable_config()->set_lease_ms(
        std::chrono::ceil<std::chrono::milliseconds>(default_lease_).count());
  }
  return change;
}

absl::Status SessionAdmin::AddMembers(Members members, const SessionRecord* record,
                                      SessionChange& change) const {
  absl::flat_hash_map<std::string, const std::string*> holders;
  for (const v1::StoredMember& added : change.members) {
    holders[added.member().name()] = &registry_.Find(IncarnationOf(added))->worker.name();
  }
  for (v1::StoredMember& stored : members) {
    // It may have stopped while the others were asked.
    const WorkerRegistry::Entry* entry = registry_.Find(IncarnationOf(stored));
    if (entry == nullptr || (record && record->FindByIncarnation(IncarnationOf(stored)))) continue;
    v1::Member& member = *stored.mutable_member();
    const SessionRecord::Member* namesake = record ? record->FindByName(member.name()) : nullptr;
    const std::string* holder =
        namesake != nullptr
            ? &namesake->stored.member().worker().name()
            : holders.try_emplace(member.name(), &entry->worker.name()).first->second;
    if (holder != &entry->worker.name()) {
      return Error(absl::StatusCode::kAlreadyExists, "in this session the name ", member.name(),
                   " is taken by the worker ", *holder);
    }
    if (member.id() == 0) member.set_id(RandomId());
    member.set_joined_version(change.version);
    stored.set_session_id(change.session_id);
    change.members.push_back(std::move(stored));
  }
  return absl::OkStatus();
}

void SessionAdmin::PingAll(const Members& members, const std::string& name, const RpcContext& rpc,
                           std::function<void(absl::Status)> next) {
  std::vector<uint64_t> incarnations;
  for (const v1::StoredMember& member : members) {
    registry_.notifier().Ping(incarnations.emplace_back(IncarnationOf(member)));
  }
  registry_.notifier().AwaitConfirmation(
      incarnations, Purpose(name), rpc, [name, next = std::move(next)](const auto& silent) {
        next(silent.empty() ? absl::OkStatus() : NoAnswer(Purpose(name), ListNames(silent)));
      });
}

// Nothing exists until all have answered, so a failure leaves nothing behind.
void SessionAdmin::PrepareSession(const std::string& name, const v1::SessionConfig& config,
                                  RpcContext rpc, const OnPrepared& next) {
  if (absl::Status status = CheckNew(name); !status.ok()) return next(status);
  v1::SessionConfig resolved = config;
  const absl::StatusOr<Members> initial = MemberChooser(registry_, config).InitialMembers(resolved);
  if (absl::IsNotFound(initial.status())) {
    const std::string absent(initial.status().message());
    retries_.emplace_back([=, this](Instant now) mutable {
      if (rpc.dropped.stop_requested()) return next(CallerGone());
      if (now >= rpc.deadline) return next(NoAnswer(Purpose(name), absent));
      if (now - rpc.now >= kLogAbsenceEvery) {
        Log(LogLevel::kWarning, Purpose(name), " still waits for ", absent);
        rpc.now = now;
      }
      PrepareSession(name, config, rpc, next);
    });
    return;
  }
  if (!initial.ok()) return next(initial.status());
  PingAll(*initial, name, rpc, [=, this](absl::Status status) {
    SessionChange change = NewSession(name, resolved);
    status.Update(CheckNew(name));
    if (status.ok()) status = AddMembers(*initial, nullptr, change);
    status.ok() ? next(std::move(change)) : next(status);
  });
}

void SessionAdmin::Tick(Instant now) {
  now_ = now;
  if (now < next_retry_) return;
  next_retry_ = now == kNever ? now : now + kRetryEvery;
  ExpireWaitingJoins(now);
  for (const auto& retry : std::exchange(retries_, {})) retry(now);
}

template <typename Response>
void SessionAdmin::ReplyOnceConfirmed(const absl::StatusOr<SessionTable::Notified>& notified,
                                      RpcContext rpc, const Reply<Response>& reply,
                                      Response response) {
  if (!notified.ok()) return reply(notified.status());
  rpc.now = std::max(rpc.now, now_);
  rpc.deadline = std::min(rpc.deadline, rpc.now + kConfirmationWait);
  registry_.notifier().AwaitConfirmation(
      *notified, "a change of a session", rpc,
      [reply, response = std::move(response)](const auto&) { reply(response); });
}

template <typename Request, typename Response>
void SessionAdmin::CommitAndDescribe(const Request& request, SessionRecord record,
                                     const SessionChange& change, const RpcContext& rpc,
                                     const Reply<Response>& reply) {
  record.Apply(change);  // `record` is a copy: the response must be stored with the change.
  Response response;
  *response.mutable_session() = record.Describe();
  response.mutable_session()->set_nodes(record.graph().size() + change.nodes.size());
  const v1::StoredRequest receipt = RequestLog::Receipt(request, response.SerializeAsString());
  ReplyOnceConfirmed(table_.Commit({{change}, {receipt}}), rpc, reply, response);
}

// Clients' calls.

void SessionAdmin::Create(const v1::CreateSessionRequest& request, const RpcContext& rpc,
                          const Reply<v1::CreateSessionResponse>& reply) {
  const absl::Status checked = CheckSessionConfig(request.config());
  if (!checked.ok()) return reply(checked);
  const auto commit = [=, this](absl::StatusOr<SessionChange> change) {
    if (!change.ok()) return reply(change.status());
    const auto& filters = request.config().filters();
    if (change->members.empty() && !filters.empty()) return reply(NothingMatches(filters));
    const absl::Status placed = graphs_.Place(request.graph(), nullptr, *change);
    if (!placed.ok()) return reply(placed);
    CommitAndDescribe(request, SessionRecord(*change->created, now_), *change, rpc, reply);
  };
  PrepareSession(request.name(), request.config(), rpc, commit);
}

void SessionAdmin::Extend(const v1::ExtendSessionRequest& request, const RpcContext& rpc,
                          const Reply<v1::ExtendSessionResponse>& reply) {
  const auto before = FindExtended(request);
  if (!before.ok()) return reply(before.status());
  const auto filters = DeviceFilters::Parse(request.filters());
  if (!filters.ok()) return reply(filters.status());
  const Members members = filters->empty()
                              ? Members()
                              : MemberChooser(registry_, (*before)->config()).Matching(*filters);
  if (members.empty() && !filters->empty()) return reply(NothingMatches(request.filters()));

  PingAll(members, request.name(), rpc, [=, this](absl::Status status) {
    const auto record = FindExtended(request);
    status.Update(record.status());
    if (!status.ok()) return reply(status);
    SessionChange change{(*record)->id(), (*record)->version() + 1};
    status = AddMembers(members, *record, change);
    if (status.ok()) status = graphs_.Place(request.graph(), *record, change);
    if (!status.ok()) return reply(status);
    CommitAndDescribe(request, **record, change, rpc, reply);
  });
}

void SessionAdmin::Close(const v1::CloseSessionRequest& request, const RpcContext& rpc,
                         const Reply<v1::CloseSessionResponse>& reply) {
  const auto record = table_.Find(request.name(), request.id());
  if (!record.ok()) return reply(record.status());
  ReplyOnceConfirmed(table_.Commit({{SessionTable::Ending(**record, "the session was closed")},
                                    {RequestLog::Receipt(request)}}),
                     rpc, reply, {});
}

void SessionAdmin::Reset(const v1::ResetRequest& request, const RpcContext& rpc,
                         const Reply<v1::ResetResponse>& reply) {
  const auto filters = DeviceFilters::Parse(request.filters());
  if (!filters.ok()) return reply(filters.status());
  std::map<uint64_t, v1::ResourceReset> resets;
  for (const WorkerRegistry::Entry* entry : registry_.List()) {
    const v1::Worker part = filters->Select(entry->worker, entry->worker.name());
    if (part.devices().empty()) continue;
    *resets[part.incarnation()].mutable_devices() = part.devices();
    *resets[part.incarnation()].mutable_containers() = request.containers();
  }
  if (resets.empty() && !filters->empty()) return reply(NothingMatches(request.filters()));

  // A later master cannot know whether the workers cleared their containers.
  Transaction closing{{}, {RequestLog::Receipt(request, std::nullopt)}};
  for (const auto& [name, record] : table_.records()) {
    const auto is_reset = [&](const auto& member) {
      return resets.contains(member.second.incarnation());
    };
    if (filters->empty() || std::ranges::any_of(record.members(), is_reset)) {
      closing.changes.push_back(SessionTable::Ending(record, "the session was closed by a reset"));
    }
  }
  const absl::StatusOr<SessionTable::Notified> notified = table_.Commit(closing);
  if (!notified.ok()) return reply(notified.status());
  std::vector<uint64_t> incarnations;
  for (auto& [incarnation, reset] : resets) {
    registry_.notifier().NotifyReset(incarnations.emplace_back(incarnation), std::move(reset));
  }
  registry_.notifier().AwaitConfirmation(incarnations, "a reset", rpc,
                                         [=, this](const auto& silent) {
                                           if (!silent.empty())
                                             return reply(NoAnswer("the reset", ListNames(silent)));
                                           ReplyOnceConfirmed(notified, rpc, reply, {});
                                         });
}

absl::StatusOr<v1::ListDevicesResponse> SessionAdmin::ListDevices(
    const v1::ListDevicesRequest& request) const {
  FERRY_ASSIGN_OR_RETURN(const auto workers, table_.ListWorkers(request.session()));
  v1::ListDevicesResponse response;
  for (const auto& [name, worker] : workers) {
    for (const std::string& device : worker->devices())
      response.add_devices(name.ToString() + device);
  }
  return response;
}

v1::DescribeClusterResponse SessionAdmin::Describe(bool only_workers) const {
  v1::DescribeClusterResponse response;
  for (const WorkerRegistry::Entry* entry : registry_.List()) {
    *response.add_workers() = entry->worker;
    if (entry->lame_duck) response.add_lame_ducks(entry->worker.incarnation());
  }
  if (only_workers) return response;
  for (const auto& [name, record] : table_.records()) {
    v1::Session& session = *response.add_sessions() = record.Describe();
    const StepCounts& counts = record.steps.counts();
    session.set_steps(counts.steps);
    session.set_failed_steps(counts.failed);
    session.mutable_step_latencies_ns()->Add(counts.latencies_ns.begin(),
                                             counts.latencies_ns.end());
  }
  return response;
}

// Workers' calls.

void SessionAdmin::Join(const v1::JoinSessionRequest& request, const RpcContext& rpc,
                        const Reply<v1::JoinSessionResponse>& reply) {
  absl::Status status = registry_.Find(request.caller()).status();
  status.Update(CheckSessionConfig(request.config()));
  if (!status.ok()) return reply(status);
  table_.ApplyLeaving(request.caller().incarnation(), request.left());

  if (table_.Find(request.name()).ok()) return CommitJoin(request, std::nullopt, rpc, reply);
  if (!request.config().filters().empty() || !request.config().cluster().empty()) {
    return CreateAndJoin(request, rpc, reply);
  }
  if (status = CheckNew(request.name()); !status.ok()) return reply(status);
  CommitJoin(request, NewSession(request.name(), request.config()), rpc, reply);
}

// The first join creates the session and the rest wait, or each would ping all the members.
void SessionAdmin::CreateAndJoin(const v1::JoinSessionRequest& request, const RpcContext& rpc,
                                 const Reply<v1::JoinSessionResponse>& reply) {
  const auto found =
      waiting_joins_.try_emplace({request.name(), request.config().SerializeAsString()});
  const auto under_way = found.first;
  if (!found.second) return under_way->second.push_back({request, rpc, reply});
  PrepareSession(
      request.name(), request.config(), rpc, [=, this](absl::StatusOr<SessionChange> creation) {
        const std::list<WaitingJoin> others = std::move(waiting_joins_.extract(under_way).mapped());
        if (table_.Find(request.name()).ok()) {
          CommitJoin(request, std::nullopt, rpc, reply);
        } else {
          creation.ok() ? CommitJoin(request, *std::move(creation), rpc, reply)
                        : reply(creation.status());
        }
        for (const WaitingJoin& other : others) {
          retries_.emplace_back([other, this](Instant now) {
            now == kNever ? other.reply(MasterStopping())
                          : Join(other.request, other.rpc, other.reply);
          });
        }
      });
}

void SessionAdmin::ExpireWaitingJoins(Instant now) {
  for (auto& [key, joins] : waiting_joins_) {
    std::optional<absl::Status> timed_out;
    joins.remove_if([&](const WaitingJoin& join) {
      if (now < join.rpc.deadline && !join.rpc.dropped.stop_requested()) return false;
      if (!timed_out) {
        v1::SessionConfig resolved = join.request.config();
        const auto initial =
            MemberChooser(registry_, join.request.config()).InitialMembers(resolved);
        timed_out = NoAnswer(
            Purpose(join.request.name()),
            initial.ok() ? "some of its workers" : std::string(initial.status().message()));
      }
      join.reply(*timed_out);
      return true;
    });
  }
}

void SessionAdmin::CommitJoin(const v1::JoinSessionRequest& request,
                              std::optional<SessionChange> creation, const RpcContext& rpc,
                              const Reply<v1::JoinSessionResponse>& reply) {
  if (rpc.dropped.stop_requested()) return reply(CallerGone());
  uint64_t id = 0;
  const absl::StatusOr<SessionChange> change = PlanJoin(request, std::move(creation), id);
  if (!change.ok()) return reply(change.status());
  v1::JoinSessionResponse response;
  response.set_member_id(id);
  ReplyOnceConfirmed(
      change->members.empty() ? SessionTable::Notified() : table_.Commit({{*change}}), rpc, reply,
      response);
}

// Sets `id` to the member's. The change has no members if the worker has joined already.
absl::StatusOr<SessionChange> SessionAdmin::PlanJoin(const v1::JoinSessionRequest& request,
                                                     std::optional<SessionChange> creation,
                                                     uint64_t& id) const {
  FERRY_ASSIGN_OR_RETURN(const WorkerRegistry::Entry* entry, registry_.Find(request.caller()));
  const uint64_t incarnation = request.caller().incarnation();
  const SessionRecord* record = creation ? nullptr : *table_.Find(request.name());
  if (const SessionRecord::Member* member =
          record ? record->FindByIncarnation(incarnation) : nullptr) {
    id = member->id();
    SessionChange change{record->id(), record->version()};
    if (!member->stored.holds()) change.members.emplace_back(member->stored).set_holds(true);
    return change;
  }
  id = request.member_id();
  if (id == 0 || table_.SessionOf(incarnation, id) != nullptr ||
      (record && record->members().contains(id))) {
    return Invalid("a member needs a random id of its own");
  }
  SessionChange change =
      creation ? *std::move(creation) : SessionChange{record->id(), record->version() + 1};
  std::erase_if(change.members,
                [&](const auto& each) { return IncarnationOf(each) == incarnation; });
  v1::StoredMember joiner =
      MemberChooser(registry_, record ? record->config() : change.created->config())
          .Joining(*entry);
  joiner.set_holds(true);
  joiner.mutable_member()->set_id(id);
  FERRY_RETURN_IF_ERROR(AddMembers({joiner}, record, change));
  return change;
}

void SessionAdmin::Leave(const v1::LeaveSessionRequest& request, const RpcContext& rpc,
                         const Reply<v1::LeaveSessionResponse>& reply) {
  if (const auto found = registry_.Find(request.caller()); !found.ok())
    return reply(found.status());
  ReplyOnceConfirmed(table_.ApplyLeaving(request.caller().incarnation(), request.left()), rpc,
                     reply, {});
}

}  // namespace tensorferry
