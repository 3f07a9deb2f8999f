#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "base/mutex.h"
#include "control/worker/heartbeat_client.h"
#include "runtime/session/session_manager.h"
#include "tensorferry/worker.h"

namespace tensorferry {

// A worker's calls to the master about sessions: it joins and leaves them, applies the master's
// updates to the SessionManager, and wakes the callers that wait for an update. A `handle` is the
// worker's member id in one session.
//
// WorkerRuntime owns it. Any thread may call it, without the engine lock. Most calls block.
class SessionClient {
 public:
  // The parts of the worker that it uses, which outlive it.
  struct Env {
    const ForkGuard& fork_guard;
    ProgressEngine& engine;
    RendezvousManager& rendezvous;
    SessionManager& sessions;
    MasterClient& master;
    HeartbeatClient& heartbeat;
    std::string worker_name;
    absl::Duration default_timeout;
    std::stop_token stopping;
  };

  // One counted reference to a joined session. Give it back with Release.
  struct Hold {
    uint64_t handle = 0;
    std::string worker_name = {};  // What the session calls this worker.
    std::shared_ptr<SessionPort> port = {};
  };

  explicit SessionClient(Env env) : env_(std::move(env)) {}

  static absl::Status Stopped() { return absl::CancelledError("this worker has stopped"); }

  absl::StatusOr<Hold> Join(const std::string& session, const JoinOptions& options);
  // Gives back one hold. The worker leaves the session with its last one.
  void Release(uint64_t handle);
  // Leaves the session, however many holds there are.
  void Abort(uint64_t handle, const absl::Status& status);
  // Ends the session for every member.
  absl::Status Close(uint64_t handle, const CallOptions& options);
  absl::Status Barrier(uint64_t handle, const std::string& name, const BarrierOptions& options);
  // Returns the session's new version.
  absl::StatusOr<uint64_t> Extend(uint64_t handle, v1::ExtendSessionRequest& request,
                                  const CallOptions& options);
  // Returns once this worker knows of every member that the plan names.
  absl::StatusOr<v1::StepPlan> PlanStep(const v1::PlanStepRequest& request,
                                        const CallOptions& options);
  absl::StatusOr<MemberChange> NextChange(uint64_t handle, ChangeQueue& queue,
                                          const CallOptions& options);
  // Runs `call` with a limit that also ends when this worker leaves or stops, and at `also_cancel`.
  absl::Status CallMaster(uint64_t handle, const CallOptions& options,
                          const std::function<absl::Status(const WaitLimit&)>& call,
                          const std::stop_token& also_cancel = {});

  // Applies what the master says of one session. After an error that session is over here.
  absl::Status ApplyUpdate(const v1::MemberNews& update);
  // Ends every session on this worker, without telling the master.
  void EndAll(const Ending& ending);

 private:
  class CallScope;

  absl::StatusOr<Hold> Acquire(const std::string& session, const v1::SessionConfig& config,
                               const WaitLimit& wait_limit);
  absl::Status AwaitMembers(uint64_t handle, const std::map<std::string, int>& wanted,
                            const WaitLimit& wait_limit);
  // `should_leave` runs under the engine lock.
  void LeaveIf(uint64_t handle, const absl::Status& status, const std::string& reason,
               const std::function<bool(WorkerSession&)>& should_leave);
  // Whether `condition` came true in time. It runs under the engine lock, now and after each
  // update.
  bool AwaitUpdate(const WaitLimit& wait_limit, const std::function<bool()>& condition);
  void WakeWaiters();

  const Env env_;
  Mutex mutex_;
  CondVar woken_;
  uint64_t wakeups_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorferry
