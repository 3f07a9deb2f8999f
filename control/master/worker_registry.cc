#include "control/master/worker_registry.h"

#include <algorithm>

#include "base/limits.h"
#include "base/log.h"
#include "control/security/trust.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kLogSilenceEvery = 10s;
// A dying process closes its connections and its port one after another.
constexpr Nanos kProbeAfterDrop = 50ms;
constexpr Nanos kProbeEvery = 400ms;
constexpr size_t kMaxProbesAtOnce = 64;
constexpr Nanos kTrialEvery = 10s;

int64_t Milliseconds(Nanos span) {
  return std::chrono::ceil<std::chrono::milliseconds>(span).count();
}

absl::Status Unknown() {
  return absl::NotFoundError(
      "the master does not know this worker: it missed its heartbeats, or the master restarted");
}

}  // namespace

// Coming and going.

absl::Status WorkerRegistry::Check(const v1::RegisterRequest& request) const {
  const v1::Worker& worker = request.worker();
  if (request.protocol_version() != kControlProtocolVersion) {
    return Error(absl::StatusCode::kFailedPrecondition, Quoted(worker.name()),
                 " speaks control protocol ", request.protocol_version(), " and the master speaks ",
                 kControlProtocolVersion, "; run the same Tensorferry release on both");
  }
  FERRY_ASSIGN_OR_RETURN(const WorkerName name, WorkerName::Parse(worker.name()));
  FERRY_RETURN_IF_ERROR(CheckSize("the address", worker.address().size(), kMaxNameSize));
  FERRY_RETURN_IF_ERROR(CheckCount("devices", worker.devices_size(), kMaxDevicesOfWorker));
  FERRY_RETURN_IF_ERROR(CheckCount("ops", request.ops_size(), kMaxOps));
  for (const std::string& device : worker.devices()) {
    FERRY_RETURN_IF_ERROR(DeviceName::Parse(device).status());
  }
  const auto known = records_.find(worker.incarnation());
  if (worker.incarnation() == 0 || request.key().size() != kWorkerKeySize ||
      (known != records_.end() &&
       (known->second.name != name || !SameSecret(known->second.key, request.key())))) {
    return Invalid("a worker needs a random incarnation and key of its own");
  }
  if (known != records_.end() || records_.size() < kMaxWorkers) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "the master has its limit of ", kMaxWorkers,
               " workers");
}

void WorkerRegistry::Register(const v1::RegisterRequest& request, const CallTimes& times,
                              Reply<v1::RegisterResponse> reply) {
  if (absl::Status status = Check(request); !status.ok()) {
    Log(LogLevel::kWarning, "a worker was refused: ", status.message());
    return reply(status);
  }
  Claim claim{request, *WorkerName::Parse(request.worker().name()), times.now, std::move(reply),
              times.dropped};
  claim.request.mutable_worker()->set_name(claim.name.ToString());
  if (const auto holder = by_name_.find(claim.name); holder != by_name_.end()) {
    claim.deadline = std::max(times.now, records_.at(holder->second).heard);
  }
  claim.deadline = std::min(times.deadline, claim.deadline + timeout_);
  if (!Settle(claim, times.now)) claims_.push_back(std::move(claim));
}

bool WorkerRegistry::Settle(const Claim& claim, Instant now) {
  const v1::Worker& worker = claim.request.worker();
  if (claim.dropped.stop_requested()) return claim.reply(CallerGone()), true;
  // Another claim with its incarnation may have been granted while this one waited.
  if (absl::Status status = Check(claim.request); !status.ok()) return claim.reply(status), true;
  const uint64_t holder = by_name_.try_emplace(claim.name, worker.incarnation()).first->second;
  if (holder != worker.incarnation()) {
    if (now < claim.deadline) return false;
    claim.reply(Error(absl::StatusCode::kAlreadyExists, "the name ", worker.name(),
                      " is in use by the worker at ", records_.at(holder).worker.address()));
    return true;
  }
  Record& record = records_[holder];
  record.worker = worker;
  record.key = claim.request.key();
  record.ops = claim.request.ops();
  record.metrics_address = claim.request.metrics_address();
  record.name = claim.name;
  record.restored = false;
  record.heard = record.next_trial = now;
  Log(LogLevel::kInfo, worker.name(), " registered from ", worker.address());
  v1::RegisterResponse response;
  response.set_protocol_version(kControlProtocolVersion);
  response.set_heartbeat_interval_ms(Milliseconds(interval_));
  response.set_heartbeat_timeout_ms(Milliseconds(timeout_));
  claim.reply(response);
  return true;
}

void WorkerRegistry::Restore(const Entry& entry, Instant now) {
  const v1::Worker& worker = entry.worker;
  const absl::StatusOr<WorkerName> name = WorkerName::Parse(worker.name());
  if (!name.ok() || records_.contains(worker.incarnation()) ||
      !by_name_.emplace(*name, worker.incarnation()).second) {
    return;
  }
  Record& record = records_[worker.incarnation()];
  static_cast<Entry&>(record) = entry;
  record.name = *name;
  record.restored = true;
  record.heard = now + kReconnectTime;
}

void WorkerRegistry::Unregister(const v1::Caller& caller) {
  if (Find(caller).ok()) Remove(caller.incarnation(), /*died=*/false, "it has stopped");
}

void WorkerRegistry::Remove(uint64_t incarnation, bool died, const std::string& reason) {
  Record record = std::move(records_.extract(incarnation).mapped());
  by_name_.erase(record.name);
  lost_ += died ? 1 : 0;
  Log(died ? LogLevel::kWarning : LogLevel::kInfo, record.worker.name(), " is gone: ", reason);
  if (record.waiting_heartbeat) record.waiting_heartbeat(Unknown());
  observer_->OnRemoved(incarnation, died, reason);
  for (auto& [news, confirmation] : record.confirmations) {
    if (died) confirmation->died.push_back(record.worker.name());
    Confirm(*confirmation, incarnation);
  }
}

absl::StatusOr<const WorkerRegistry::Entry*> WorkerRegistry::Find(const v1::Caller& caller) const {
  const Entry* entry = Find(caller.incarnation());
  if (entry == nullptr) return Unknown();
  if (SameSecret(entry->key, caller.key())) return entry;
  return Error(absl::StatusCode::kPermissionDenied, "the caller is not ", entry->worker.name());
}

const WorkerRegistry::Entry* WorkerRegistry::Find(uint64_t incarnation) const {
  const auto found = records_.find(incarnation);
  return found == records_.end() ? nullptr : &found->second;
}

const WorkerRegistry::Entry* WorkerRegistry::Find(const WorkerName& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : Find(found->second);
}

WorkerRegistry::Record* WorkerRegistry::RecordOf(uint64_t incarnation) {
  const auto found = records_.find(incarnation);
  return found == records_.end() ? nullptr : &found->second;
}

std::vector<const WorkerRegistry::Entry*> WorkerRegistry::List() const {
  std::vector<const Entry*> entries;
  entries.reserve(by_name_.size());
  for (const auto& [name, incarnation] : by_name_) entries.push_back(Find(incarnation));
  return entries;
}

// Heartbeats and news.

void WorkerRegistry::Heartbeat(const v1::HeartbeatRequest& request, const CallTimes& times,
                               Reply<v1::HeartbeatResponse> reply) {
  if (const auto found = Find(request.caller()); !found.ok()) return reply(found.status());
  const uint64_t incarnation = request.caller().incarnation();
  Record& record = records_.at(incarnation);
  if (record.restored) {
    v1::HeartbeatResponse response;
    response.set_register_again(true);
    return reply(response);
  }
  if (times.now - record.answered_at < interval_) echoed_ = std::max(echoed_, record.answered_at);
  AnswerWithoutNews(record);  // One that its caller has given up on.
  record.heard = times.now;
  record.late = false;
  record.missed = 0;
  record.waiting_heartbeat = std::move(reply);
  record.answer_by = std::min(times.deadline, times.now + interval_);
  record.probe_at = kNever;
  if (request.lame_duck() && !std::exchange(record.lame_duck, true)) {
    Log(LogLevel::kInfo, record.worker.name(), " is a lame duck");
  }
  record.seen_news = std::clamp(request.seen_news(), record.seen_news, record.news);
  std::erase_if(record.changes,
                [&](const auto& change) { return change.second.number <= record.seen_news; });
  record.resets.erase(record.resets.begin(), record.resets.upper_bound(record.seen_news));
  while (!record.confirmations.empty() && record.confirmations.begin()->first <= record.seen_news) {
    Confirm(*record.confirmations.extract(record.confirmations.begin()).mapped(), incarnation);
  }
  if (record.sent_news > record.seen_news || record.news_due <= times.now) Answer(record);
}

void WorkerRegistry::AnswerWithoutNews(Record& record) {
  if (!record.waiting_heartbeat) return;
  v1::HeartbeatResponse response;
  response.set_news(record.seen_news);
  record.answered_at = last_tick_.value_or(record.heard);
  record.probe_at = std::min(record.probe_at, record.answered_at + kProbeEvery);
  std::exchange(record.waiting_heartbeat, nullptr)(std::move(response));
}

void WorkerRegistry::Answer(Record& record) {
  if (!record.waiting_heartbeat) return;
  if (members_to_tell_ <= 0 && !record.changes.empty()) {
    record.news_due = {};
    if (last_tick_ >= record.answer_by) AnswerWithoutNews(record);
    return;
  }
  v1::HeartbeatResponse response;
  response.set_news(record.news);
  response.set_shut_down(record.dismissed);
  for (const auto& [member_id, news] : record.changes) {
    v1::MemberNews& change = *response.add_changes();
    change.set_member_id(member_id);
    if (news.ended) {
      change.set_ended(*news.ended);
    } else {
      *change.mutable_session() = observer_->Compose(record.worker.incarnation(), member_id);
      members_to_tell_ -= change.session().members_size();
    }
  }
  for (const auto& [number, reset] : record.resets) *response.add_resets() = reset;
  const Instant now = last_tick_.value_or(record.heard);
  if (!record.changes.empty()) record.changes_sent_at = now;
  record.answered_at = now;
  record.sent_news = record.news;
  record.news_due = kNever;
  record.probe_at = std::min(record.probe_at, now + kProbeEvery);
  std::exchange(record.waiting_heartbeat, nullptr)(std::move(response));
}

void WorkerRegistry::Announce(Record& record, Instant due) {
  ++record.news;
  record.news_due = std::min(record.news_due, due);
  if (due <= last_tick_.value_or(due)) Answer(record);
}

void WorkerRegistry::TellChanged(uint64_t incarnation, uint64_t member_id, Nanos pace) {
  if (Record* record = RecordOf(incarnation)) {
    record->changes[member_id] = {record->news + 1, std::nullopt};
    Announce(*record, record->changes_sent_at + pace);
  }
}

void WorkerRegistry::TellEnded(uint64_t incarnation, uint64_t member_id,
                               const std::string& reason) {
  if (Record* record = RecordOf(incarnation)) {
    MemberNews& news = record->changes[member_id];
    news = {record->news + 1, news.ended.value_or(reason)};
    Announce(*record);
  }
}

void WorkerRegistry::TellReset(uint64_t incarnation, v1::ResourceReset reset) {
  if (Record* record = RecordOf(incarnation)) {
    record->resets[record->news + 1] = std::move(reset);
    Announce(*record);
  }
}

void WorkerRegistry::Dismiss(uint64_t incarnation) {
  if (Record* record = RecordOf(incarnation)) {
    record->dismissed = true;
    Announce(*record);
  }
}

void WorkerRegistry::Poke(uint64_t incarnation) {
  if (Record* record = RecordOf(incarnation)) Announce(*record);
}

// Confirmations.

void WorkerRegistry::AwaitConfirmation(const std::vector<uint64_t>& incarnations,
                                       std::string purpose, const CallTimes& times,
                                       OnConfirmed done) {
  const auto confirmation = std::make_shared<Confirmation>(Confirmation{
      {}, {}, std::move(purpose), times.deadline, times.now + kLogSilenceEvery, std::move(done)});
  for (uint64_t incarnation : incarnations) {
    Record* record = RecordOf(incarnation);
    if (record == nullptr || record->seen_news == record->news) continue;
    confirmation->pending.insert(incarnation);
    record->confirmations.emplace_hint(record->confirmations.end(), record->news, confirmation);
  }
  if (confirmation->pending.empty()) return Conclude(*confirmation);
  confirmations_.push_back(confirmation);
}

void WorkerRegistry::Confirm(Confirmation& confirmation, uint64_t incarnation) {
  confirmation.pending.erase(incarnation);
  if (confirmation.pending.empty()) Conclude(confirmation);
}

void WorkerRegistry::Conclude(Confirmation& confirmation) {
  if (const OnConfirmed done = std::exchange(confirmation.done, nullptr))
    done(Silent(confirmation));
}

std::vector<std::string> WorkerRegistry::Silent(const Confirmation& confirmation) const {
  std::vector<std::string> names = confirmation.died;
  for (uint64_t incarnation : confirmation.pending) {
    if (const Entry* entry = Find(incarnation)) names.push_back(entry->worker.name());
  }
  std::sort(names.begin(), names.end());
  return names;
}

void WorkerRegistry::TickConfirmations(Instant now) {
  for (const std::shared_ptr<Confirmation>& confirmation : confirmations_) {
    if (now >= confirmation->deadline) Conclude(*confirmation);
    if (!confirmation->done || now < confirmation->next_log) continue;
    confirmation->next_log = now + kLogSilenceEvery;
    Log(LogLevel::kWarning, confirmation->purpose, " still waits for ",
        ListNames(Silent(*confirmation)));
  }
  confirmations_.remove_if([](const auto& confirmation) { return !confirmation->done; });
}

// Noticing deaths.

void WorkerRegistry::OnHeartbeatDropped(const v1::Caller& caller) {
  if (!Find(caller).ok()) return;
  Record& record = records_.at(caller.incarnation());
  record.probe_at = std::min(record.probe_at, last_tick_.value_or(record.heard) + kProbeAfterDrop);
}

std::vector<const v1::Worker*> WorkerRegistry::TakeDueProbes(Instant now) {
  std::vector<const v1::Worker*> due;
  for (auto& [incarnation, record] : records_) {
    if (now < (record.listened ? record.probe_at : record.next_trial)) continue;
    // A trial only finds out whether the port can be reached from here.
    record.probe_at = record.listened ? now + kProbeEvery : kNever;
    record.next_trial = now + kTrialEvery;
    due.push_back(&record.worker);
    if (due.size() == kMaxProbesAtOnce) break;
  }
  return due;
}

void WorkerRegistry::OnProbed(uint64_t incarnation, Port port) {
  Record* record = RecordOf(incarnation);
  if (record == nullptr || port == Port::kUnknown) return;
  if (port == Port::kListens) {
    record->listened = true;
  } else if (record->listened && record->probe_at != kNever) {
    Remove(incarnation, /*died=*/true, "it sends no heartbeat, and its port has closed");
  }
}

void WorkerRegistry::Tick(Instant now, Instant caught_up) {
  // While the master itself was stopped, no worker could be heard. While it is far behind, a
  // heartbeat may time out unread.
  const Nanos gap = now - last_tick_.value_or(now);
  const Instant heard_until = std::min(now, std::max(caught_up, echoed_));
  const bool deaf = gap > interval_ || now - heard_until > interval_;
  last_tick_ = now;
  members_to_tell_ = now - caught_up > gap ? kMembersInOneTick / 10 : kMembersInOneTick;
  std::vector<uint64_t> dead;
  for (auto& [incarnation, record] : records_) {
    if (now >= std::min(record.answer_by, record.news_due)) Answer(record);
    if (deaf && record.heard < now) record.heard = std::min(now, record.heard + gap);
    const Nanos silence = heard_until - record.heard;
    const uint64_t missed = std::max(record.missed, HeartbeatsMissedIn(silence, interval_));
    missed_heartbeats_ += missed - std::exchange(record.missed, missed);
    if (silence >= timeout_) {
      dead.push_back(incarnation);
    } else if (silence >= (interval_ + timeout_) / 2 && !std::exchange(record.late, true)) {
      Log(LogLevel::kWarning, record.worker.name(), " is missing its heartbeats");
    }
  }
  for (uint64_t incarnation : dead) {
    Remove(incarnation, /*died=*/true, "it sent no heartbeat for " + ToString(timeout_));
  }
  claims_.remove_if([&](const Claim& claim) { return Settle(claim, now); });
  TickConfirmations(now);
}

void WorkerRegistry::Shutdown() {
  for (const Claim& claim : std::exchange(claims_, {})) claim.reply(MasterStopping());
  for (; !confirmations_.empty(); confirmations_.pop_front()) Conclude(*confirmations_.front());
  for (auto& [incarnation, record] : records_) {
    if (const auto reply = std::exchange(record.waiting_heartbeat, nullptr))
      reply(MasterStopping());
  }
}

}  // namespace tensorferry
