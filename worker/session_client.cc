#include "worker/session_client.h"

#include <utility>

#include "base/limits.h"
#include "base/status.h"
#include "control/sessions/session_config.h"

namespace tensorferry {

// The deadline of one blocking call, and a token that its caller or the worker's stop cancels.
class SessionClient::CallScope {
 public:
  CallScope(const Env& env, const CallOptions& options)
      : deadline_(After(options.timeout.value_or(env.default_timeout))),
        by_caller_(options.cancel, [this] { Cancel(); }),
        by_stop_(env.stopping, [this] { Cancel(); }) {}

  WaitLimit wait_limit() const { return {deadline_, cancel_.get_token()}; }
  void Cancel() { cancel_.request_stop(); }

 private:
  const Instant deadline_;
  std::stop_source cancel_;
  std::stop_callback<std::function<void()>> by_caller_;
  std::stop_callback<std::function<void()>> by_stop_;
};

absl::StatusOr<SessionClient::Hold> SessionClient::Join(const std::string& session,
                                                        const JoinOptions& options) {
  FERRY_RETURN_IF_ERROR(env_.fork_guard.Check());
  if (env_.stopping.stop_requested()) return Stopped();
  if (const ProgressEngine::Lock lock(env_.engine); env_.rendezvous.draining())
    return ShuttingDown();
  FERRY_RETURN_IF_ERROR(CheckSessionName(session));
  for (const auto& [job, least] : options.wait_for) FERRY_RETURN_IF_ERROR(CheckJobName(job));
  FERRY_ASSIGN_OR_RETURN(const v1::SessionConfig config, MakeSessionConfig(options.create));

  const CallScope scope(env_, {options.timeout, options.cancel});
  FERRY_ASSIGN_OR_RETURN(Hold hold, Acquire(session, config, scope.wait_limit()));
  absl::Status status = AwaitMembers(hold.handle, options.wait_for, scope.wait_limit());
  if (status.ok()) return hold;
  Release(hold.handle);
  return status;
}

absl::StatusOr<SessionClient::Hold> SessionClient::Acquire(const std::string& session,
                                                           const v1::SessionConfig& config,
                                                           const WaitLimit& wait_limit) {
  while (true) {
    FERRY_ASSIGN_OR_RETURN(const uint64_t handle, env_.heartbeat.Join(session, config, wait_limit));
    absl::Status status;
    Hold hold{handle};
    const bool known = AwaitUpdate(wait_limit, [&]() REQUIRES_ENGINE {
      const absl::StatusOr<WorkerSession*> found = env_.sessions.Find(handle);
      status = found.status();
      if (!found.ok()) return env_.rendezvous.EndingOf(handle) != nullptr;
      if ((*found)->membership.version() == 0) return false;
      ++(*found)->holders;
      hold.worker_name = (*found)->devices.worker().ToString();
      hold.port = (*found)->rendezvous->port();
      return true;
    });
    if (known && status.ok()) return hold;
    if (!known) {
      status = wait_limit.GaveUp("the master did not send the session");
      LeaveIf(handle, status, "it gave up joining",
              [](WorkerSession& held) REQUIRES_ENGINE { return held.holders == 0; });
    }
    // CANCELLED: another thread left at the same moment, and took this membership with it.
    if (!absl::IsCancelled(status) || !wait_limit.Pause(std::chrono::milliseconds(1)))
      return status;
  }
}

absl::Status SessionClient::AwaitMembers(uint64_t handle, const std::map<std::string, int>& wanted,
                                         const WaitLimit& wait_limit) {
  if (wanted.empty()) return absl::OkStatus();
  absl::Status ended;
  std::string shortfall;
  std::shared_ptr<const MemberWait> wait;
  const bool in_time = AwaitUpdate(wait_limit, [&]() REQUIRES_ENGINE {
    const absl::StatusOr<WorkerSession*> found = env_.sessions.Find(handle);
    ended = found.status();
    if (!found.ok()) return true;
    shortfall = (*found)->membership.DescribeShortfall(wanted);
    if (!shortfall.empty() && wait == nullptr) wait = (*found)->NoteMemberWait(wanted);
    return shortfall.empty();
  });
  if (in_time) return ended;
  if (wait_limit.cancel.stop_requested())
    return WithContext("cancelled", absl::CancelledError(shortfall));
  return Error(absl::StatusCode::kDeadlineExceeded, "timed out: ", shortfall);
}

void SessionClient::Release(uint64_t handle) {
  LeaveIf(handle, absl::CancelledError("this worker left the session"), "it let go of it",
          [](WorkerSession& session) REQUIRES_ENGINE { return --session.holders == 0; });
}

void SessionClient::Abort(uint64_t handle, const absl::Status& status) {
  LeaveIf(handle, status, absl::StrCat("it aborted: ", status.message()),
          [](WorkerSession&) { return true; });
}

void SessionClient::LeaveIf(uint64_t handle, const absl::Status& status, const std::string& reason,
                            const std::function<bool(WorkerSession&)>& should_leave) {
  if (env_.fork_guard.forked() || env_.stopping.stop_requested()) return;
  std::shared_ptr<WorkerSession> deleted;
  {
    const ProgressEngine::Lock lock(env_.engine);
    if (env_.rendezvous.EndingOf(handle) != nullptr) return;
    const absl::StatusOr<WorkerSession*> session = env_.sessions.Find(handle);
    if (session.ok() && !should_leave(**session)) return;
    env_.heartbeat.NoteLeaving(handle, reason);
    if (session.ok()) (*session)->left.request_stop();
    deleted = env_.sessions.Delete(handle,
                                   {status, Error(absl::StatusCode::kUnavailable, env_.worker_name,
                                                  " left the session: ", reason)});
  }
  WakeWaiters();
  env_.heartbeat.TellLeavings();
}

absl::Status SessionClient::Close(uint64_t handle, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(env_.fork_guard.Check());
  v1::CloseSessionRequest request;
  request.set_request_id(RandomId());
  {
    const ProgressEngine::Lock lock(env_.engine);
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, env_.sessions.Find(handle));
    request.set_name(session->name);
    request.set_id(session->id);
    env_.engine.Drain();  // Sends the acknowledgements that wait for a reply.
  }
  FERRY_RETURN_IF_ERROR(env_.master.Call(request, CallScope(env_, options).wait_limit()).status());
  v1::MemberNews update;
  update.set_member_id(handle);
  update.set_ended("the session was closed");
  ApplyUpdate(update).IgnoreError();
  return absl::OkStatus();
}

absl::Status SessionClient::Barrier(uint64_t handle, const std::string& name,
                                    const BarrierOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckBarrierName(name));
  if (!options.job.empty()) FERRY_RETURN_IF_ERROR(CheckJobName(options.job));
  if (const int count = options.count.value_or(1);
      count < 1 || std::cmp_greater(count, kMaxWorkers))
    return Invalid("count must be from 1 to ", kMaxWorkers, ", not ", count);
  return CallMaster(handle, {options.timeout, options.cancel}, [&](const WaitLimit& wait_limit) {
    return env_.heartbeat.Barrier(handle, name, options.job, options.count.value_or(0), wait_limit);
  });
}

absl::Status SessionClient::CallMaster(uint64_t handle, const CallOptions& options,
                                       const std::function<absl::Status(const WaitLimit&)>& call,
                                       const std::stop_token& also_cancel) {
  FERRY_RETURN_IF_ERROR(env_.fork_guard.Check());
  CallScope scope(env_, options);
  std::stop_token left;
  {
    const ProgressEngine::Lock lock(env_.engine);
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, env_.sessions.Find(handle));
    left = session->left.get_token();
  }
  const std::stop_callback on_leaving(left, [&scope] { scope.Cancel(); });
  const std::stop_callback on_other_cause(also_cancel, [&scope] { scope.Cancel(); });
  absl::Status status = call(scope.wait_limit());
  if (status.ok() || !left.stop_requested()) return status;
  const ProgressEngine::Lock lock(env_.engine);
  return env_.sessions.Find(handle).status();
}

absl::StatusOr<uint64_t> SessionClient::Extend(uint64_t handle, v1::ExtendSessionRequest& request,
                                               const CallOptions& options) {
  request.set_request_id(RandomId());
  uint64_t version = 0;
  FERRY_RETURN_IF_ERROR(CallMaster(handle, options, [&](const WaitLimit& wait_limit) {
    FERRY_ASSIGN_OR_RETURN(const auto response, env_.master.Call(request, wait_limit));
    version = response.session().version();
    return absl::OkStatus();
  }));
  return version;
}

absl::StatusOr<v1::StepPlan> SessionClient::PlanStep(const v1::PlanStepRequest& request,
                                                     const CallOptions& options) {
  v1::StepPlan plan;
  FERRY_RETURN_IF_ERROR(CallMaster(request.member_id(), options, [&](const WaitLimit& wait_limit) {
    FERRY_ASSIGN_OR_RETURN(plan, env_.heartbeat.PlanStep(request, wait_limit));
    const bool known = AwaitUpdate(wait_limit, [&]() REQUIRES_ENGINE {
      const absl::StatusOr<WorkerSession*> found = env_.sessions.Find(request.member_id());
      return !found.ok() || (*found)->membership.version() >= plan.session_version();
    });
    return known ? absl::OkStatus() : wait_limit.GaveUp("the master did not send the members");
  }));
  return plan;
}

absl::StatusOr<MemberChange> SessionClient::NextChange(uint64_t handle, ChangeQueue& queue,
                                                       const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(env_.fork_guard.Check());
  absl::StatusOr<MemberChange> next;
  const WaitLimit wait_limit{After(options.timeout.value_or(env_.default_timeout)), options.cancel};
  const bool in_time = AwaitUpdate(wait_limit, [&]() REQUIRES_ENGINE {
    if (!queue.changes.empty()) {
      next = std::move(queue.changes.front());
      queue.changes.pop_front();
    } else if (queue.overflowed) {
      next = Error(absl::StatusCode::kResourceExhausted, "more than ", ChangeQueue::kMaxSize,
                   " changes went unread, and later ones were dropped");
    } else if (const absl::Status ended = env_.sessions.Find(handle).status(); !ended.ok()) {
      next = ended;
    } else {
      return false;
    }
    return true;
  });
  return in_time ? next : wait_limit.GaveUp("nothing changed");
}

absl::Status SessionClient::ApplyUpdate(const v1::MemberNews& update) {
  absl::Status status;
  {
    const ProgressEngine::Lock lock(env_.engine);
    if (env_.stopping.stop_requested()) return status;
    env_.engine.Drain();  // The update must not overtake messages that have already arrived.
    status = update.has_session() ? env_.sessions.Apply(update.member_id(), update.session())
                                  : absl::AbortedError(update.ended());
    if (!status.ok()) env_.sessions.DeleteInBackground(update.member_id(), {status, status});
  }
  WakeWaiters();
  return status;
}

void SessionClient::EndAll(const Ending& ending) {
  {
    const ProgressEngine::Lock lock(env_.engine);
    env_.sessions.DeleteAll(ending);
  }
  WakeWaiters();
}

bool SessionClient::AwaitUpdate(const WaitLimit& wait_limit,
                                const std::function<bool()>& condition) {
  const std::stop_callback on_cancel(wait_limit.cancel, [this] { WakeWaiters(); });
  MutexLock lock(mutex_);
  while (true) {
    const uint64_t seen = wakeups_;
    lock.Unlock();
    if (const ProgressEngine::Lock engine(env_.engine); condition()) return true;
    lock.Relock();
    const auto woken = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return wakeups_ != seen; };
    if (!woken() && wait_limit.cancel.stop_requested()) return false;
    if (!woken_.WaitUntil(mutex_, wait_limit.deadline, woken)) return false;
  }
}

void SessionClient::WakeWaiters() {
  const MutexLock lock(mutex_);
  ++wakeups_;
  woken_.NotifyAll();
}

}  // namespace tensorferry
