// WorkerRuntime's calls that join a session, ask the master about it, and leave it.

#include "base/status.h"
#include "base/text.h"
#include "control/sessions/session_config.h"
#include "jobs/specs.h"
#include "worker/worker_runtime.h"

namespace tensorferry {

// A blocking call, which its caller or the worker's stop can cancel.
class WorkerRuntime::Call {
 public:
  Call(const WorkerRuntime& runtime, const CallOptions& options)
      : deadline_(After(options.timeout.value_or(runtime.timeout_))),
        by_caller_(options.cancel, [this] { cancel_.request_stop(); }),
        by_stop_(runtime.stopping_.get_token(), [this] { cancel_.request_stop(); }) {}

  WaitLimit wait_limit() const { return {deadline_, cancel_.get_token()}; }
  void Cancel() { cancel_.request_stop(); }

 private:
  const Instant deadline_;
  std::stop_source cancel_;
  std::stop_callback<std::function<void()>> by_caller_;
  std::stop_callback<std::function<void()>> by_stop_;
};

absl::StatusOr<WorkerRuntime::Hold> WorkerRuntime::Join(const std::string& session,
                                                        const JoinOptions& options) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  if (stopping_.stop_requested()) return Stopped();
  if (const ProgressEngine::Lock lock(*engine_); rendezvous_.draining()) return ShuttingDown();
  FERRY_RETURN_IF_ERROR(CheckSessionName(session));
  for (const auto& [job, least] : options.wait_for) FERRY_RETURN_IF_ERROR(CheckJobName(job));
  FERRY_ASSIGN_OR_RETURN(const v1::SessionConfig config, MakeSessionConfig(options.create));

  const Call call(*this, {options.timeout, options.cancel});
  FERRY_ASSIGN_OR_RETURN(Hold hold, Enter(session, config, call.wait_limit()));
  absl::Status status = AwaitMembers(hold.handle, options.wait_for, call.wait_limit());
  if (status.ok()) return hold;
  Release(hold.handle);
  return status;
}

absl::StatusOr<JobSession> WorkerRuntime::JoinJob(const v1::Job& job, const WaitLimit& wait_limit) {
  FERRY_ASSIGN_OR_RETURN(const Hold hold,
                         Join(SessionNameOf(job), {.timeout = TimeUntil(wait_limit.deadline),
                                                   .create = {.lease = absl::Seconds(1)},
                                                   .cancel = wait_limit.cancel}));
  const ProgressEngine::Lock lock(*engine_);
  FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, sessions_.Find(hold.handle));
  return JobSession{hold.handle, session->rendezvous->port()};
}

absl::StatusOr<WorkerRuntime::Hold> WorkerRuntime::Enter(const std::string& session,
                                                         const v1::SessionConfig& config,
                                                         const WaitLimit& wait_limit) {
  while (true) {
    FERRY_ASSIGN_OR_RETURN(const uint64_t handle, heartbeat_->Join(session, config, wait_limit));
    absl::Status status;
    Hold hold{handle, ""};
    const bool known = AwaitNews(wait_limit, [&] {
      const absl::StatusOr<WorkerSession*> found = sessions_.Find(handle);
      status = found.status();
      if (!found.ok()) return rendezvous_.EndingOf(handle) != nullptr;
      if ((*found)->membership.version() == 0) return false;
      ++(*found)->holders;
      hold.worker_name = (*found)->devices.worker().ToString();
      return true;
    });
    if (known && status.ok()) return hold;
    if (!known) {
      status = wait_limit.GaveUp("the master did not send the session");
      LeaveIf(handle, status, "it gave up joining",
              [](WorkerSession& held) { return held.holders == 0; });
    }
    // CANCELLED: another thread left at the same moment, and took this membership with it.
    if (!absl::IsCancelled(status) || !wait_limit.Pause(std::chrono::milliseconds(1)))
      return status;
  }
}

absl::Status WorkerRuntime::AwaitMembers(uint64_t handle, const std::map<std::string, int>& wanted,
                                         const WaitLimit& wait_limit) {
  if (wanted.empty()) return absl::OkStatus();
  absl::Status ended;
  std::string shortfall;
  std::shared_ptr<const MemberWait> wait;
  const bool in_time = AwaitNews(wait_limit, [&] {
    const absl::StatusOr<WorkerSession*> found = sessions_.Find(handle);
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

void WorkerRuntime::Release(uint64_t handle) {
  LeaveIf(handle, absl::CancelledError("this worker left the session"), "it let go of it",
          [](WorkerSession& session) { return --session.holders == 0; });
}

void WorkerRuntime::Abort(uint64_t handle, const absl::Status& status) {
  LeaveIf(handle, status, absl::StrCat("it aborted: ", status.message()),
          [](WorkerSession&) { return true; });
}

void WorkerRuntime::LeaveIf(uint64_t handle, const absl::Status& status, const std::string& reason,
                            const std::function<bool(WorkerSession&)>& should_leave) {
  if (fork_guard_.forked() || stopping_.stop_requested()) return;
  {
    const ProgressEngine::Lock lock(*engine_);
    if (rendezvous_.EndingOf(handle) != nullptr) return;
    const absl::StatusOr<WorkerSession*> session = sessions_.Find(handle);
    if (session.ok() && !should_leave(**session)) return;
    heartbeat_->NoteLeaving(handle, reason);
    if (session.ok()) (*session)->left.request_stop();
    sessions_.Delete(handle, {status, Error(absl::StatusCode::kUnavailable, name(),
                                            " left the session: ", reason)});
  }
  AnnounceNews();
  heartbeat_->TellLeavings();
}

absl::Status WorkerRuntime::Close(uint64_t handle, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  v1::CloseSessionRequest request;
  request.set_request_id(RandomId());
  {
    const ProgressEngine::Lock lock(*engine_);
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, sessions_.Find(handle));
    request.set_name(session->name);
    request.set_id(session->id);
    engine_->Drain();  // Sends the acknowledgements that wait for a reply.
  }
  FERRY_RETURN_IF_ERROR(master_.Call(request, Call(*this, options).wait_limit()).status());
  v1::MemberNews news;
  news.set_member_id(handle);
  news.set_ended("the session was closed");
  OnMemberNews(news).IgnoreError();
  return absl::OkStatus();
}

absl::Status WorkerRuntime::Barrier(uint64_t handle, const std::string& name,
                                    const BarrierOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckBarrierName(name));
  if (!options.job.empty()) FERRY_RETURN_IF_ERROR(CheckJobName(options.job));
  return AskMaster(handle, {options.timeout, options.cancel}, [&](const WaitLimit& wait_limit) {
    return heartbeat_->Barrier(handle, name, options.job, wait_limit);
  });
}

absl::Status WorkerRuntime::AskMaster(uint64_t handle, const CallOptions& options,
                                      const std::function<absl::Status(const WaitLimit&)>& ask,
                                      const std::stop_token& also_cancel) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  Call call(*this, options);
  std::stop_token left;
  {
    const ProgressEngine::Lock lock(*engine_);
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, sessions_.Find(handle));
    left = session->left.get_token();
  }
  const std::stop_callback on_leaving(left, [&call] { call.Cancel(); });
  const std::stop_callback on_other_cause(also_cancel, [&call] { call.Cancel(); });
  absl::Status status = ask(call.wait_limit());
  if (status.ok() || !left.stop_requested()) return status;
  const ProgressEngine::Lock lock(*engine_);
  return sessions_.Find(handle).status();
}

absl::StatusOr<uint64_t> WorkerRuntime::Extend(uint64_t handle, v1::ExtendSessionRequest& request,
                                               const CallOptions& options) {
  request.set_request_id(RandomId());
  uint64_t version = 0;
  FERRY_RETURN_IF_ERROR(AskMaster(handle, options, [&](const WaitLimit& wait_limit) {
    FERRY_ASSIGN_OR_RETURN(const auto response, master_.Call(request, wait_limit));
    version = response.session().version();
    return absl::OkStatus();
  }));
  return version;
}

absl::StatusOr<v1::StepPlan> WorkerRuntime::PlanStep(const v1::PlanStepRequest& request,
                                                     const CallOptions& options) {
  v1::StepPlan plan;
  FERRY_RETURN_IF_ERROR(AskMaster(request.member_id(), options, [&](const WaitLimit& wait_limit) {
    FERRY_ASSIGN_OR_RETURN(plan, heartbeat_->PlanStep(request, wait_limit));
    const bool known = AwaitNews(wait_limit, [&] {
      const absl::StatusOr<WorkerSession*> found = sessions_.Find(request.member_id());
      return !found.ok() || (*found)->membership.version() >= plan.session_version();
    });
    return known ? absl::OkStatus() : wait_limit.GaveUp("the master did not send the members");
  }));
  return plan;
}

absl::StatusOr<MemberChange> WorkerRuntime::NextChange(uint64_t handle, ChangeQueue& queue,
                                                       const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  absl::StatusOr<MemberChange> next;
  const WaitLimit wait_limit{After(options.timeout.value_or(timeout_)), options.cancel};
  const bool in_time = AwaitNews(wait_limit, [&] {
    if (!queue.changes.empty()) {
      next = std::move(queue.changes.front());
      queue.changes.pop_front();
    } else if (queue.overflowed) {
      next = Error(absl::StatusCode::kResourceExhausted, "more than ", ChangeQueue::kLongest,
                   " changes went unread, and later ones were dropped");
    } else if (const absl::Status ended = sessions_.Find(handle).status(); !ended.ok()) {
      next = ended;
    } else {
      return false;
    }
    return true;
  });
  return in_time ? next : wait_limit.GaveUp("nothing changed");
}

}  // namespace tensorferry
