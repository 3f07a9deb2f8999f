#include "control/session_table.h"

#include <algorithm>

#include "absl/strings/str_join.h"

#include "base/log.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// A frozen member delays a change by no more than this.
constexpr Nanos kConfirmationWait = std::chrono::milliseconds(500);
constexpr int kMostDepartures = 1024;

v1::Session WithoutSecrets(v1::Session session) {
  for (v1::Member& member : *session.mutable_members())
    member.mutable_worker()->clear_link_secret();
  return session;
}

template <typename Response>
Response WithSession(const v1::Session& session) {
  Response response;
  *response.mutable_session() = WithoutSecrets(session);
  return response;
}

absl::Status UnknownSession(absl::StatusCode code, const std::string& name) {
  return Error(code, "there is no session ", Quoted(name),
               ": it was closed or collected, or the master may have restarted");
}

template <typename Strings>
absl::Status NothingMatches(const Strings& filters) {
  return Error(absl::StatusCode::kNotFound, "no registered worker has a device that matches ",
               Quoted(absl::StrJoin(filters, ", ")));
}

}  // namespace

absl::StatusOr<SessionTable::Record*> SessionTable::Find(const std::string& name, uint64_t id) {
  const auto found = records_.find(name);
  if (found != records_.end() && (id == 0 || id == found->second.session->id())) {
    return &found->second;
  }
  return UnknownSession(absl::StatusCode::kAborted, name);
}

absl::StatusOr<SessionTable::Record*> SessionTable::FindAtVersion(const std::string& name,
                                                                  uint64_t version) {
  FERRY_ASSIGN_OR_RETURN(Record * record, Find(name));
  if (record->session->version() == version) return record;
  return Error(absl::StatusCode::kAborted, "the session ", Quoted(name), " is at version ",
               record->session->version(), ", not ", version);
}

SessionTable::Workers SessionTable::Select(const DeviceFilters& filters) const {
  Workers selected;
  if (filters.empty()) return selected;
  for (const v1::Worker* worker : roster_.List()) {
    if (v1::Worker part = filters.Select(*worker); part.devices_size() > 0) {
      selected.push_back(std::move(part));
    }
  }
  return selected;
}

void SessionTable::Ask(const Workers& workers, const std::string& name, CallTimes times,
                       std::function<void(absl::Status)> next) {
  std::vector<uint64_t> incarnations;
  for (const v1::Worker& worker : workers) {
    incarnations.push_back(worker.incarnation());
    roster_.Poke(worker.incarnation());
  }
  const std::string purpose = absl::StrCat("the session ", Quoted(name));
  roster_.AwaitConfirmation(
      incarnations, purpose, times, [purpose, next = std::move(next)](const auto& silent) {
        next(silent.empty() ? absl::OkStatus()
                            : Error(absl::StatusCode::kDeadlineExceeded, purpose,
                                    " got no answer from ", ListNames(silent)));
      });
}

template <typename Response>
void SessionTable::ReplyOnceSeen(const std::vector<uint64_t>& told, CallTimes times,
                                 const Reply<Response>& reply, Response response) {
  times.now = std::max(times.now, now_);
  times.deadline = std::min(times.deadline, times.now + kConfirmationWait);
  roster_.AwaitConfirmation(
      told, "a change of a session", times,
      [reply, response = std::move(response)](const auto&) { reply(response); });
}

void SessionTable::Create(const v1::CreateSessionRequest& request, CallTimes times,
                          const Reply<v1::CreateSessionResponse>& reply) {
  const auto check_name = [this, name = request.name()] {
    if (!records_.contains(name)) return CheckSessionName(name);
    return Error(absl::StatusCode::kAlreadyExists, "the session ", Quoted(name), " already exists");
  };
  if (absl::Status status = check_name(); !status.ok()) return reply(status);
  const auto& texts = request.config().filters();
  const auto filters = texts.empty() ? DeviceFilters::Parse(std::vector<std::string>{"/"})
                                     : DeviceFilters::Parse(texts);
  if (!filters.ok()) return reply(filters.status());
  const Workers workers = Select(*filters);
  if (workers.empty() && !texts.empty()) return reply(NothingMatches(texts));

  // Nothing exists until all have answered, so a failure leaves nothing behind.
  Ask(workers, request.name(), times, [=, this](absl::Status status) {
    status.Update(check_name());
    if (!status.ok()) return reply(status);
    Record& record = Add(request.name(), request.config(), times.now);
    AddMembers(record, workers);
    const std::vector<uint64_t> told = Publish(record);
    ReplyOnceSeen(told, times, reply, WithSession<v1::CreateSessionResponse>(*record.session));
  });
}

void SessionTable::Extend(const v1::ExtendSessionRequest& request, CallTimes times,
                          const Reply<v1::ExtendSessionResponse>& reply) {
  const absl::StatusOr<Record*> before = FindAtVersion(request.name(), request.version());
  if (!before.ok()) return reply(before.status());
  const auto filters = DeviceFilters::Parse(request.filters());
  if (!filters.ok()) return reply(filters.status());
  const Workers workers = Select(*filters);
  if (workers.empty() && !filters->empty()) return reply(NothingMatches(request.filters()));

  Ask(workers, request.name(), times, [=, this](absl::Status status) {
    const absl::StatusOr<Record*> record = FindAtVersion(request.name(), request.version());
    status.Update(record.status());
    if (!status.ok()) return reply(status);
    AddMembers(**record, workers);
    const std::vector<uint64_t> told = Publish(**record);
    ReplyOnceSeen(told, times, reply, WithSession<v1::ExtendSessionResponse>(*(*record)->session));
  });
}

void SessionTable::Close(const v1::CloseSessionRequest& request, CallTimes times,
                         const Reply<v1::CloseSessionResponse>& reply) {
  const absl::StatusOr<Record*> record = Find(request.name(), request.id());
  if (!record.ok()) return reply(record.status());
  ReplyOnceSeen(End(**record, "the session was closed"), times, reply, {});
}

void SessionTable::Join(const v1::JoinSessionRequest& request, CallTimes times,
                        const Reply<v1::JoinSessionResponse>& reply) {
  ApplyLeaving(request.incarnation(), request.left());
  const auto filters = DeviceFilters::Parse(request.config().filters());
  if (!filters.ok()) return reply(filters.status());
  const Workers founders = records_.contains(request.name()) ? Workers() : Select(*filters);

  Ask(founders, request.name(), times, [=, this](const absl::Status& status) {
    const absl::StatusOr<uint64_t> id = status.ok() ? Admit(request, founders, times.now) : status;
    if (!id.ok()) return reply(id.status());
    std::vector<uint64_t> members;
    for (const v1::Member& member : records_.at(request.name()).session->members()) {
      members.push_back(member.worker().incarnation());
    }
    v1::JoinSessionResponse response;
    response.set_member_id(*id);
    ReplyOnceSeen(members, times, reply, response);
  });
}

absl::StatusOr<uint64_t> SessionTable::Admit(const v1::JoinSessionRequest& request,
                                             const Workers& founders, Instant now) {
  FERRY_RETURN_IF_ERROR(CheckSessionName(request.name()));
  FERRY_ASSIGN_OR_RETURN(const v1::Worker* worker, roster_.Find(request.incarnation()));
  const auto taken = memberships_.find({request.incarnation(), request.member_id()});
  if (request.member_id() == 0 ||
      (taken != memberships_.end() && taken->second->session->name() != request.name())) {
    return Invalid("a member needs a random id of its own");
  }
  const bool is_new = !records_.contains(request.name());
  Record& record =
      is_new ? Add(request.name(), request.config(), now) : records_.at(request.name());

  const int members_before = record.session->members_size();
  const v1::Worker part = DeviceFilters::Parse(record.session->config().filters())->Select(*worker);
  const uint64_t id =
      AddMember(record, part.devices_size() > 0 ? part : *worker, request.member_id());
  record.holders.insert(id);
  if (is_new) AddMembers(record, founders);
  if (record.session->members_size() != members_before) Publish(record);
  return id;
}

void SessionTable::Leave(const v1::LeaveSessionRequest& request, CallTimes times,
                         const Reply<v1::LeaveSessionResponse>& reply) {
  ReplyOnceSeen(ApplyLeaving(request.incarnation(), request.left()), times, reply, {});
}

std::vector<uint64_t> SessionTable::ApplyLeaving(
    uint64_t incarnation, const google::protobuf::RepeatedPtrField<v1::Leaving>& left) {
  std::vector<uint64_t> all_told;
  for (const v1::Leaving& leaving : left) {
    const auto found = memberships_.find({incarnation, leaving.member_id()});
    if (found == memberships_.end()) continue;
    const std::vector<uint64_t> told =
        RemoveMember(*found->second, leaving.member_id(), /*died=*/false, leaving.reason());
    all_told.insert(all_told.end(), told.begin(), told.end());
  }
  return all_told;
}

void SessionTable::RemoveWorker(uint64_t incarnation, bool died, const std::string& reason) {
  while (true) {
    const auto next = memberships_.lower_bound({incarnation, 0});
    if (next == memberships_.end() || next->first.first != incarnation) return;
    RemoveMember(*next->second, next->first.second, died, reason);
  }
}

SessionTable::Record& SessionTable::Add(const std::string& name, const v1::SessionConfig& config,
                                        Instant now) {
  Record& record = records_[name] = {std::make_shared<v1::Session>(), {}, std::max(now, now_)};
  record.session->set_name(name);
  record.session->set_id(RandomId());
  *record.session->mutable_config() = config;
  if (config.lease_ms() <= 0) {
    record.session->mutable_config()->set_lease_ms(
        std::chrono::ceil<std::chrono::milliseconds>(default_lease_).count());
  }
  return record;
}

uint64_t SessionTable::AddMember(Record& record, const v1::Worker& worker, uint64_t id) {
  for (auto next = memberships_.lower_bound({worker.incarnation(), 0});
       next != memberships_.end() && next->first.first == worker.incarnation(); ++next) {
    if (next->second == &record) return next->first.second;
  }
  v1::Session& session = *record.session;
  v1::Member& member = *session.add_members();
  member.set_id(id);
  *member.mutable_worker() = worker;
  member.set_joined_version(session.version() + 1);
  memberships_[{worker.incarnation(), id}] = &record;

  auto& departures = *session.mutable_departures();
  departures.erase(std::remove_if(departures.begin(), departures.end(),
                                  [&](const auto& gone) { return gone.name() == worker.name(); }),
                   departures.end());
  return id;
}

void SessionTable::AddMembers(Record& record, const Workers& workers) {
  for (const v1::Worker& worker : workers) {
    // It may have stopped while the others were asked.
    if (roster_.Find(worker.incarnation()).ok()) AddMember(record, worker, RandomId());
  }
}

std::vector<uint64_t> SessionTable::RemoveMember(Record& record, uint64_t id, bool died,
                                                 const std::string& reason) {
  v1::Session& session = *record.session;
  auto& members = *session.mutable_members();
  const auto member = std::find_if(members.begin(), members.end(),
                                   [id](const v1::Member& other) { return other.id() == id; });
  const v1::Worker worker = member->worker();
  if (died && session.config().fail_fast()) {
    return End(record,
               absl::StrCat("the session is fail-fast, and ", worker.name(), " died: ", reason));
  }
  members.erase(member);
  memberships_.erase({worker.incarnation(), id});
  if (record.holders.erase(id) > 0) record.last_held = std::max(record.last_held, now_);
  roster_.Tell(worker.incarnation(), id, "this worker left the session");

  auto& departures = *session.mutable_departures();
  if (departures.size() == kMostDepartures) departures.erase(departures.begin());
  v1::Departure& departure = *departures.Add();
  departure.set_name(worker.name());
  departure.set_version(session.version() + 1);
  departure.set_died(died);
  departure.set_reason(reason);
  return Publish(record);
}

std::vector<uint64_t> SessionTable::Publish(Record& record) {
  record.session->set_version(record.session->version() + 1);
  std::vector<uint64_t> told;
  for (const v1::Member& member : record.session->members()) {
    told.push_back(member.worker().incarnation());
    roster_.Tell(told.back(), member.id(), record.session);
  }
  return told;
}

std::vector<uint64_t> SessionTable::End(Record& record, const std::string& reason) {
  const std::shared_ptr<v1::Session> session = record.session;
  records_.erase(session->name());
  std::vector<uint64_t> told;
  for (const v1::Member& member : session->members()) {
    told.push_back(member.worker().incarnation());
    memberships_.erase({told.back(), member.id()});
    roster_.Tell(told.back(), member.id(), reason);
  }
  return told;
}

v1::RenewSessionsResponse SessionTable::Renew(const v1::RenewSessionsRequest& request,
                                              Instant now) {
  v1::RenewSessionsResponse response;
  for (const auto& [name, id] : request.ids()) {
    if (const absl::StatusOr<Record*> record = Find(name, id); record.ok()) {
      (*record)->last_held = now;
    } else {
      response.add_unknown_ids(id);
    }
  }
  return response;
}

void SessionTable::Tick(Instant now) {
  now_ = now;
  for (auto next = records_.begin(); next != records_.end();) {
    Record& record = (next++)->second;
    const absl::Duration lease = absl::Milliseconds(record.session->config().lease_ms());
    if (!record.holders.empty() || now < After(lease, record.last_held)) continue;
    const std::string reason = absl::StrCat(
        "the session ", Quoted(record.session->name()),
        " was collected: nobody held it for its lease of ", absl::FormatDuration(lease),
        " (set by its option `lease` or the master's --session-lease)");
    Log(record.session->members().empty() ? LogLevel::kInfo : LogLevel::kWarning, reason);
    End(record, reason);
  }
}

absl::StatusOr<v1::ListDevicesResponse> SessionTable::ListDevices(
    const v1::ListDevicesRequest& request) const {
  v1::ListDevicesResponse response;
  const auto add = [&](const v1::Worker& worker) {
    for (const std::string& device : worker.devices()) response.add_devices(worker.name() + device);
  };
  if (request.session().empty()) {
    for (const v1::Worker* worker : roster_.List()) add(*worker);
    return response;
  }
  const auto found = records_.find(request.session());
  if (found == records_.end()) {
    return UnknownSession(absl::StatusCode::kInvalidArgument, request.session());
  }
  for (const v1::Member& member : found->second.session->members()) add(member.worker());
  return response;
}

v1::DescribeClusterResponse SessionTable::Describe() const {
  v1::DescribeClusterResponse response;
  for (const v1::Worker* worker : roster_.List()) {
    (*response.add_workers() = *worker).clear_link_secret();
  }
  for (const auto& [name, record] : records_) {
    *response.add_sessions() = WithoutSecrets(*record.session);
  }
  return response;
}

}  // namespace tensorferry
