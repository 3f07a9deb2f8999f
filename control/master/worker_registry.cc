#include "control/master/worker_registry.h"

#include <algorithm>

#include "base/limits.h"
#include "base/log.h"
#include "control/security/trust.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// A dying process closes its connections and its port one after another.
constexpr Nanos kProbeAfterDrop = 50ms;
constexpr Nanos kProbeEvery = 400ms;
constexpr size_t kMaxProbesAtOnce = 64;
constexpr Nanos kReachCheckEvery = 10s;

int64_t Milliseconds(Nanos span) {
  return std::chrono::ceil<std::chrono::milliseconds>(span).count();
}

absl::Status UnknownWorker() {
  return absl::NotFoundError(
      "the master does not know this worker: it missed its heartbeats, or the master restarted");
}

}  // namespace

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

void WorkerRegistry::Register(const v1::RegisterRequest& request, const RpcContext& rpc,
                              Reply<v1::RegisterResponse> reply) {
  if (absl::Status status = Check(request); !status.ok()) {
    Log(LogLevel::kWarning, "a worker was refused: ", status.message());
    return reply(status);
  }
  PendingRegistration pending{.request = request,
                              .name = *WorkerName::Parse(request.worker().name()),
                              .deadline = rpc.deadline,
                              .holder_dead_by = rpc.now + timeout_,
                              .reply = std::move(reply),
                              .dropped = rpc.dropped};
  pending.request.mutable_worker()->set_name(pending.name.ToString());
  if (!TryAnswer(pending, rpc.now)) pending_.push_back(std::move(pending));
}

bool WorkerRegistry::TryAnswer(const PendingRegistration& pending, Instant now) {
  const v1::Worker& worker = pending.request.worker();
  if (pending.dropped.stop_requested()) return pending.reply(CallerGone()), true;
  // Another registration with its incarnation may have been granted while this one waited.
  if (absl::Status status = Check(pending.request); !status.ok())
    return pending.reply(status), true;
  const uint64_t holder = by_name_.try_emplace(pending.name, worker.incarnation()).first->second;
  if (holder != worker.incarnation()) {
    if (now < pending.deadline && records_.at(holder).last_call < pending.holder_dead_by)
      return false;
    pending.reply(Error(absl::StatusCode::kAlreadyExists, "the name ", worker.name(),
                        " is in use by the worker at ", records_.at(holder).worker.address()));
    return true;
  }
  Record& record = records_[holder];
  notifier_.AddWorker(worker);
  record.worker = worker;
  record.key = pending.request.key();
  record.ops = pending.request.ops();
  record.metrics_address = pending.request.metrics_address();
  record.name = pending.name;
  record.restored = false;
  record.heard = record.last_call = record.next_reach_check = now;
  Log(LogLevel::kInfo, worker.name(), " registered from ", worker.address());
  v1::RegisterResponse response;
  response.set_protocol_version(kControlProtocolVersion);
  response.set_heartbeat_interval_ms(Milliseconds(interval_));
  response.set_heartbeat_timeout_ms(Milliseconds(timeout_));
  pending.reply(response);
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
  notifier_.AddWorker(worker);
  static_cast<Entry&>(record) = entry;
  record.name = *name;
  record.restored = true;
  record.heard = now + kReconnectTime;
}

void WorkerRegistry::Unregister(const v1::Caller& caller) {
  if (Find(caller).ok()) Remove(caller.incarnation(), /*died=*/false, "it has stopped");
}

void WorkerRegistry::Remove(uint64_t incarnation, bool died, const std::string& reason) {
  const Record record = std::move(records_.extract(incarnation).mapped());
  by_name_.erase(record.name);
  lost_ += died ? 1 : 0;
  Log(died ? LogLevel::kWarning : LogLevel::kInfo, record.worker.name(), " is gone: ", reason);
  notifier_.ReleaseHeartbeat(incarnation, UnknownWorker());
  on_removed_(incarnation, died, reason);
  // Last, so that those who waited for its confirmation find it gone from its sessions.
  notifier_.RemoveWorker(incarnation, died);
}

void WorkerRegistry::Dismiss(uint64_t incarnation) {
  if (records_.contains(incarnation)) records_.at(incarnation).dismissed = true;
  notifier_.NotifyShutdown(incarnation);
}

absl::StatusOr<const WorkerRegistry::Entry*> WorkerRegistry::Find(const v1::Caller& caller) const {
  const Entry* entry = Find(caller.incarnation());
  if (entry == nullptr) return UnknownWorker();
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

std::vector<const WorkerRegistry::Entry*> WorkerRegistry::List() const {
  std::vector<const Entry*> entries;
  entries.reserve(by_name_.size());
  for (const auto& [name, incarnation] : by_name_) entries.push_back(Find(incarnation));
  return entries;
}

void WorkerRegistry::Heartbeat(const v1::HeartbeatRequest& request, const RpcContext& rpc,
                               Reply<v1::HeartbeatResponse> reply) {
  if (const auto found = Find(request.caller()); !found.ok()) return reply(found.status());
  const uint64_t incarnation = request.caller().incarnation();
  Record& record = records_.at(incarnation);
  if (record.restored) {
    v1::HeartbeatResponse response;
    response.set_register_again(true);
    return reply(response);
  }
  if (rpc.now - record.answered_at < interval_) echoed_ = std::max(echoed_, record.answered_at);
  notifier_.ReleaseHeartbeat(incarnation);  // The worker has given up on any earlier one.
  record.heard = record.last_call = rpc.now;
  record.late = false;
  record.missed = 0;
  record.probe_at = kNever;
  if (request.lame_duck() && !std::exchange(record.lame_duck, true)) {
    Log(LogLevel::kInfo, record.worker.name(), " is a lame duck");
  }
  auto answer = [this, &record,
                 reply = std::move(reply)](absl::StatusOr<v1::HeartbeatResponse> response) {
    if (response.ok()) {  // After an error the record may be gone.
      record.answered_at = last_tick_.value_or(record.heard);
      record.probe_at = std::min(record.probe_at, record.answered_at + kProbeEvery);
    }
    reply(std::move(response));
  };
  notifier_.HoldHeartbeat(incarnation, request.seen_news(), rpc.now,
                          std::min(rpc.deadline, rpc.now + interval_), std::move(answer));
}

void WorkerRegistry::OnHeartbeatDropped(const v1::Caller& caller) {
  if (!Find(caller).ok()) return;
  Record& record = records_.at(caller.incarnation());
  record.probe_at = std::min(record.probe_at, last_tick_.value_or(record.heard) + kProbeAfterDrop);
}

std::vector<const v1::Worker*> WorkerRegistry::TakeDueProbes(Instant now) {
  std::vector<const v1::Worker*> due;
  for (auto& [incarnation, record] : records_) {
    if (now < (record.listened ? record.probe_at : record.next_reach_check)) continue;
    record.probe_at = record.listened ? now + kProbeEvery : kNever;
    record.next_reach_check = now + kReachCheckEvery;
    due.push_back(&record.worker);
    if (due.size() == kMaxProbesAtOnce) break;
  }
  return due;
}

void WorkerRegistry::OnProbed(uint64_t incarnation, Port port) {
  if (port == Port::kUnknown || !records_.contains(incarnation)) return;
  Record& record = records_.at(incarnation);
  if (port == Port::kListens) {
    record.listened = true;
  } else if (record.listened && record.probe_at != kNever) {
    Remove(incarnation, /*died=*/true, "it sends no heartbeat, and its port has closed");
  }
}

void WorkerRegistry::Tick(Instant now, Instant caught_up) {
  // Silence does not count while the master was suspended, or is so far behind that a heartbeat may
  // time out unread.
  const Nanos gap = now - last_tick_.value_or(now);
  const Instant heard_until = std::min(now, std::max(caught_up, echoed_));
  const bool deaf = gap > interval_ || now - heard_until > interval_;
  last_tick_ = now;
  notifier_.SendDue(now, /*master_is_busy=*/now - caught_up > gap);
  std::vector<uint64_t> dead;
  for (auto& [incarnation, record] : records_) {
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
  pending_.remove_if([&](const PendingRegistration& pending) { return TryAnswer(pending, now); });
  notifier_.ExpireConfirmations(now);
}

void WorkerRegistry::Shutdown() {
  for (const PendingRegistration& pending : std::exchange(pending_, {}))
    pending.reply(MasterStopping());
  notifier_.ExpireConfirmations(kNever);
  for (const auto& [id, record] : records_) notifier_.ReleaseHeartbeat(id, MasterStopping());
}

}  // namespace tensorferry
