#include "control/worker/heartbeat_client.h"

#include "base/exhaustion.h"
#include "base/log.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr Nanos kLeaveTimeout = std::chrono::seconds(1);

}  // namespace

HeartbeatClient::HeartbeatClient(MasterClient& master, v1::Worker self, std::string key,
                                 Listener& listener, Nanos watchdog)
    : master_(master), self_(std::move(self)), listener_(listener), watchdog_(watchdog) {
  caller_.set_incarnation(self_.incarnation());
  caller_.set_key(std::move(key));
}

template <typename Request>
auto HeartbeatClient::CallWithLeavings(Request request, const WaitLimit& wait_limit) {
  *request.mutable_caller() = caller_;
  {
    const MutexLock lock(mutex_);
    for (const auto& [member_id, reason] : unconfirmed_leavings_) {
      v1::Leaving& leaving = *request.add_left();
      leaving.set_member_id(member_id);
      leaving.set_reason(reason);
    }
    steps_.AddUnconfirmed(*request.mutable_step_reports());
  }
  auto response = master_.Call(request, wait_limit);
  if (response.ok()) {
    const MutexLock lock(mutex_);
    for (const v1::Leaving& leaving : request.left())
      unconfirmed_leavings_.erase(leaving.member_id());
    steps_.Confirm(request.step_reports(), [this](uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(
                                               mutex_) { return standings_.contains(id); });
  }
  return response;
}

// Registering and heartbeats.

absl::Status HeartbeatClient::Start(const WaitLimit& wait_limit) {
  FERRY_RETURN_IF_ERROR(Register(wait_limit));
  absl::Status status = StartThread(thread_, "ferry-heartbeat", [this](auto& stop) { Run(stop); });
  if (!status.ok()) Unregister();
  return status;
}

absl::Status HeartbeatClient::Register(const WaitLimit& wait_limit) {
  v1::RegisterRequest request;
  request.set_protocol_version(kControlProtocolVersion);
  *request.mutable_worker() = self_;
  request.set_key(caller_.key());
  *request.mutable_ops() = ops_;
  request.set_metrics_address(metrics_address_);
  FERRY_ASSIGN_OR_RETURN(const v1::RegisterResponse response, master_.Call(request, wait_limit));
  if (response.protocol_version() != kControlProtocolVersion) {
    return Error(absl::StatusCode::kFailedPrecondition, "the master at ", master_.address(),
                 " speaks control protocol ", response.protocol_version(), " and ", self_.name(),
                 " speaks ", kControlProtocolVersion, "; run the same Tensorferry release on both");
  }
  heartbeat_timeout_ = std::chrono::milliseconds(response.heartbeat_timeout_ms());
  seen_sequence_ = 0;
  registered_ = true;
  listener_.OnRegistered(heartbeat_timeout_);
  if (response.trace_id() != 0) listener_.OnTraced(response.trace_id());
  directory_.OnRegistered();
  const MutexLock lock(mutex_);
  heartbeat_interval_ =
      std::chrono::milliseconds(std::max<int64_t>(response.heartbeat_interval_ms(), 1));
  for (auto& [member_id, standing] : standings_) {
    standing.set_inherited(true);
    unconfirmed_standings_.insert(member_id);
  }
  return absl::OkStatus();
}

void HeartbeatClient::Run(const std::stop_token& stop) {
  Instant heard = Now();
  NoteAnswer();
  absl::StatusCode last_outcome = absl::StatusCode::kOk;
  Backoff backoff;
  while (!stop.stop_requested()) {
    // The master answers before the deadline, so a short watchdog needs no shorter heartbeats.
    const Nanos longest = std::min(heartbeat_timeout_, watchdog_ / 2);
    const WaitLimit wait_limit{std::min(Now() + longest, heard + watchdog_), stop};
    const absl::Status status = registered_ ? SendHeartbeat(wait_limit) : Register(wait_limit);
    const Instant now = Now();
    // If this process was suspended, the silence is not the master's fault.
    if (status.ok() || now > wait_limit.deadline + longest) heard = now;
    if (status.ok()) backoff = {};
    if (status.ok() || absl::IsCancelled(status)) {
      NoteAnswer();
      last_outcome = absl::StatusCode::kOk;
      continue;
    }
    if (absl::IsNotFound(status)) {
      heard = now;
      Forget(status);
      continue;
    }
    if (now - heard >= watchdog_) {
      return listener_.OnDismissed(
          Error(absl::StatusCode::kDeadlineExceeded, "the watchdog stopped ", self_.name(),
                ", which has had no master for ", ToString(watchdog_), ": ", status.message()));
    }
    if (std::exchange(last_outcome, status.code()) != status.code()) {
      Log(absl::IsDeadlineExceeded(status) ? LogLevel::kInfo : LogLevel::kWarning, self_.name(),
          " keeps trying: ", status.message());
    }
    WaitLimit{heard + watchdog_, stop}.Pause(backoff.Next());
  }
}

void HeartbeatClient::NoteAnswer() {
  const MutexLock lock(mutex_);
  const Instant now = Now();  // Under the lock, so that the count never falls.
  missed_before_ += HeartbeatsMissedIn(now - std::exchange(answered_at_, now), heartbeat_interval_);
}

uint64_t HeartbeatClient::CountMissedHeartbeats() {
  const MutexLock lock(mutex_);
  return missed_before_ + HeartbeatsMissedIn(Now() - answered_at_, heartbeat_interval_);
}

absl::Status HeartbeatClient::SendHeartbeat(const WaitLimit& wait_limit) {
  v1::HeartbeatRequest request;
  request.set_seen_news(seen_sequence_);
  directory_.AddUnconfirmed(request);
  std::stop_source interrupt;
  {
    const MutexLock lock(mutex_);
    interrupt_ = interrupt;
    request.set_lame_duck(lame_duck_);
    for (uint64_t id : unconfirmed_standings_) *request.add_standings() = standings_.at(id);
  }
  const std::stop_callback on_stop(wait_limit.cancel, [&interrupt] { interrupt.request_stop(); });
  FERRY_ASSIGN_OR_RETURN(const v1::HeartbeatResponse response,
                         CallWithLeavings(request, {wait_limit.deadline, interrupt.get_token()}));
  if (response.register_again()) {
    registered_ = false;
    return absl::OkStatus();
  }
  {
    const MutexLock lock(mutex_);
    for (const v1::Standing& sent : request.standings()) {
      if (sent.follows() == standings_.at(sent.member_id()).follows()) {
        unconfirmed_standings_.erase(sent.member_id());
      }
    }
  }
  for (const v1::Holdings& holdings : request.holdings()) directory_.NoteConfirmed(holdings);
  ApplyNotifications(response);
  return absl::OkStatus();
}

void HeartbeatClient::ApplyNotifications(const v1::HeartbeatResponse& response) {
  for (const v1::MemberNews& news : response.changes()) {
    const uint64_t id = news.member_id();
    if (news.has_session()) {
      const MutexLock lock(mutex_);
      v1::Standing& standing = standings_[id];
      standing.set_member_id(id);
      if (news.session().extent() != v1::SessionUpdate::OWN_PART) {
        standing.set_follows(true);
        standing.set_inherited(false);
        standing.set_version(news.session().version());
        unconfirmed_standings_.insert(id);
      }
    }
    const absl::Status status = listener_.OnSessionUpdate(news);
    if (news.has_session() && status.ok()) continue;
    if (news.has_session()) NoteLeaving(id, std::string(status.message()));
    const MutexLock lock(mutex_);
    standings_.erase(id);
    unconfirmed_standings_.erase(id);
  }
  for (const v1::ResourceReset& reset : response.resets()) listener_.OnReset(reset);
  seen_sequence_ = response.news();
  if (response.shut_down() && !std::exchange(dismissed_, true)) {
    listener_.OnDismissed(absl::OkStatus());
  }
}

void HeartbeatClient::Forget(const absl::Status& reason) {
  registered_ = false;
  MutexLock lock(mutex_);
  const bool had_sessions = !std::exchange(standings_, {}).empty();
  unconfirmed_standings_.clear();
  lock.Unlock();
  Log(had_sessions ? LogLevel::kWarning : LogLevel::kInfo, self_.name(),
      " registers again: ", reason.message());
  listener_.OnForgotten(absl::AbortedError(reason.message()));
}

void HeartbeatClient::Follow(uint64_t member_id) {
  const MutexLock lock(mutex_);
  const auto found = standings_.find(member_id);
  if (found == standings_.end() || found->second.follows()) return;
  found->second.set_follows(true);
  unconfirmed_standings_.insert(member_id);
  interrupt_.request_stop();
}

void HeartbeatClient::TurnLameDuck() {
  const MutexLock lock(mutex_);
  if (!std::exchange(lame_duck_, true)) interrupt_.request_stop();
}

void HeartbeatClient::Stop() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  thread_.join();
  Unregister();
}

void HeartbeatClient::Unregister() {
  v1::UnregisterRequest request;
  *request.mutable_caller() = caller_;
  {
    const MutexLock lock(mutex_);
    steps_.AddUnconfirmed(*request.mutable_step_reports());
  }
  // If this fails, the master notices the missing heartbeats.
  master_.Call(request, {Now() + kLeaveTimeout}).IgnoreError();
}

// Sessions.

absl::StatusOr<uint64_t> HeartbeatClient::Join(const std::string& session,
                                               const v1::SessionConfig& config,
                                               const WaitLimit& wait_limit) {
  v1::JoinSessionRequest request;
  request.set_name(session);
  request.set_member_id(RandomId());
  *request.mutable_config() = config;
  for (Backoff backoff;;) {
    const auto response = CallWithLeavings(request, wait_limit);
    if (response.ok()) return response->member_id();
    // NOT_FOUND lasts until the heartbeat thread has registered again.
    if (absl::IsNotFound(response.status()) && wait_limit.Pause(backoff.Next())) continue;
    NoteLeaving(request.member_id(), "it gave up joining");  // In case the call took effect.
    return response.status();
  }
}

absl::Status HeartbeatClient::Barrier(uint64_t member_id, const std::string& name,
                                      const std::string& job, uint32_t count,
                                      const WaitLimit& wait_limit) {
  v1::LeaveBarrierRequest leaving;
  v1::BarrierRequest& request = *leaving.mutable_arrival();
  request.set_request_id(RandomId());
  *request.mutable_caller() = caller_;
  request.set_member_id(member_id);
  request.set_name(name);
  request.set_job(job);
  request.set_count(count);
  absl::Status status = master_.Call(request, UntilMasterExplains(wait_limit)).status();
  if (absl::IsCancelled(status)) master_.Call(leaving, {Now() + kLeaveTimeout}).IgnoreError();
  return status;
}

absl::StatusOr<v1::StepPlan> HeartbeatClient::PlanStep(v1::PlanStepRequest request,
                                                       const WaitLimit& wait_limit) {
  *request.mutable_caller() = caller_;
  FERRY_ASSIGN_OR_RETURN(v1::PlanStepResponse response, master_.Call(request, wait_limit));
  return std::move(*response.mutable_plan());
}

void HeartbeatClient::CountStep(uint64_t member_id, Nanos latency, bool failed) {
  const MutexLock lock(mutex_);
  steps_.Count(member_id, latency, failed);
}

void HeartbeatClient::NoteLeaving(uint64_t member_id, const std::string& reason) {
  const MutexLock lock(mutex_);
  unconfirmed_leavings_.emplace(member_id, Printable(reason.substr(0, kMaxLeavingReasonSize)));
}

void HeartbeatClient::TellLeavings() {
  CallWithLeavings(v1::LeaveSessionRequest(), {Now() + kLeaveTimeout}).IgnoreError();
}

}  // namespace tensorferry
