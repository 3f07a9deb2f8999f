#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>

#include "control/client/master_client.h"
#include "control/worker/heartbeat_client.h"
#include "control/worker/worker_server.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/link/link_manager.h"
#include "graph/ops/kernel_threads.h"
#include "graph/ops/op_registry.h"
#include "jobs/worker/task_runner.h"
#include "runtime/rendezvous/rendezvous_manager.h"
#include "runtime/session/session_manager.h"
#include "tensorferry/worker.h"
#include "worker/graceful_stop.h"
#include "worker/thread_group.h"
#include "worker/worker_addresses.h"

namespace tensorferry {

// The parts of one worker, wired together. A Worker and its Sessions share it.
class WorkerRuntime : public JobHost, private HeartbeatClient::Listener {
 public:
  static absl::StatusOr<std::shared_ptr<WorkerRuntime>> Start(const WorkerOptions& options);

  WorkerRuntime(const WorkerOptions& options, const Trust& trust, DeviceManager devices,
                const WorkerAddresses& addresses, std::shared_ptr<ProgressEngine> engine,
                Transports transports, std::shared_ptr<const OpRegistry> ops);
  ~WorkerRuntime() override { Stop(); }

  const std::string& name() const { return self_.name(); }
  const std::string& address() const { return self_.address(); }
  const std::string& metrics_address() const { return metrics_address_; }
  absl::Duration timeout() const { return timeout_; }
  size_t allocation_limit() const override { return allocation_limit_; }
  const ForkGuard& fork_guard() const { return fork_guard_; }
  const std::shared_ptr<ProgressEngine>& engine() const override { return engine_; }
  const DeviceManager& devices() const override { return devices_; }
  const Transports& transports() const { return links_.transports(); }
  DirectoryClient& directory() { return heartbeat_->directory(); }
  std::stop_token draining() const override { return draining_.get_token(); }
  std::stop_token stopping() const { return stopping_.get_token(); }
  MasterClient& master() override { return master_; }
  const v1::Caller& caller() const override { return heartbeat_->caller(); }
  // Under the engine's lock.
  SessionManager& sessions() { return sessions_; }
  // Only for a session that is open, whose end must end the task.
  TaskThreads& threads() { return threads_; }

  // A worker session that has gained a holder.
  struct Hold {
    uint64_t handle;
    std::string worker_name;
  };
  absl::StatusOr<Hold> Join(const std::string& session, const JoinOptions& options);
  absl::StatusOr<JobSession> JoinJob(const v1::Job& job, const WaitLimit& wait_limit) override;
  // Takes a holder away, and with the last one leaves.
  void Release(uint64_t handle) override;
  // Leaves whoever holds it.
  void Abort(uint64_t handle, const absl::Status& status);
  absl::Status Close(uint64_t handle, const CallOptions& options);
  absl::Status Barrier(uint64_t handle, const std::string& name, const BarrierOptions& options);
  // Runs `ask`, whose wait_limit also ends when this worker leaves or stops, and at `also_cancel`.
  absl::Status AskMaster(uint64_t handle, const CallOptions& options,
                         const std::function<absl::Status(const WaitLimit&)>& ask,
                         const std::stop_token& also_cancel = {});
  // Returns the session's new version.
  absl::StatusOr<uint64_t> Extend(uint64_t handle, v1::ExtendSessionRequest& request,
                                  const CallOptions& options);
  // Returns once this worker knows of every member that the plan names.
  absl::StatusOr<v1::StepPlan> PlanStep(const v1::PlanStepRequest& request,
                                        const CallOptions& options);
  void CountStep(uint64_t handle, Nanos latency, bool failed) {
    heartbeat_->CountStep(handle, latency, failed);
  }
  absl::StatusOr<MemberChange> NextChange(uint64_t handle, ChangeQueue& queue,
                                          const CallOptions& options);

  void Shutdown();
  absl::Status failure() const { return graceful_stop_.failure(); }
  void Stop();
  // Has a thread of the worker call Stop.
  void StopSoon() { graceful_stop_.StopNow(); }
  bool AwaitStop(absl::Duration timeout) const { return server_.AwaitStop(timeout); }

 private:
  class Call;

  static absl::Status Stopped() { return absl::CancelledError("this worker has stopped"); }
  absl::Status Serve(const WorkerAddresses& addresses, const WorkerOptions& options,
                     const Trust& trust, const WaitLimit& wait_limit);
  void Drain(const WaitLimit& wait_limit);
  absl::StatusOr<Hold> Enter(const std::string& session, const v1::SessionConfig& config,
                             const WaitLimit& wait_limit);
  absl::Status AwaitMembers(uint64_t handle, const std::map<std::string, int>& wanted,
                            const WaitLimit& wait_limit);
  // Whether `condition`, which runs under the engine's lock, came true in time.
  bool AwaitNews(const WaitLimit& wait_limit, const std::function<bool()>& condition);
  void AnnounceNews();
  // Leaves if `should_leave`, which runs under the engine's lock.
  void LeaveIf(uint64_t handle, const absl::Status& status, const std::string& reason,
               const std::function<bool(WorkerSession&)>& should_leave);
  v1::DescribeWorkerResponse Describe();
  std::string DescribeMetrics();

  void OnRegistered(Nanos heartbeat_timeout) override;
  void OnTraced(uint64_t trace_id) override;
  absl::Status OnMemberNews(const v1::MemberNews& news) override;
  void OnReset(const v1::ResourceReset& reset) override;
  void OnForgotten(const absl::Status& reason) override;
  void OnDismissed(const absl::Status& failure) override;

  const ForkGuard fork_guard_;
  const absl::Duration timeout_;
  const size_t allocation_limit_;
  const DeviceManager devices_;
  const std::string key_ = RandomBytes(kWorkerKeySize);
  v1::Worker self_;
  std::string metrics_address_;
  const std::shared_ptr<const OpRegistry> ops_;
  const std::shared_ptr<KernelThreads> kernel_threads_ = std::make_shared<KernelThreads>();

  const std::shared_ptr<ProgressEngine> engine_;
  LinkManager links_;
  RendezvousManager rendezvous_;
  SessionManager sessions_;

  WorkerServer server_;
  MasterClient master_;
  std::optional<HeartbeatClient> heartbeat_;
  TaskThreads threads_;
  std::optional<TaskRunner> task_runner_;

  std::mutex news_mutex_;
  std::condition_variable_any news_arrived_;
  uint64_t news_count_ = 0;

  std::mutex stop_mutex_;
  std::stop_source draining_;
  std::stop_source stopping_;
  GracefulStop graceful_stop_;  // Last, since its thread uses the rest.
};

}  // namespace tensorferry
