#pragma once

#include <algorithm>
#include <climits>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "base/mutex.h"
#include "base/usable_cores.h"
#include "control/worker/worker_server.h"
#include "dataplane/link/link_manager.h"
#include "graph/ops/kernel_threads.h"
#include "graph/ops/op_registry.h"
#include "jobs/worker/task_runner.h"
#include "worker/graceful_stop.h"
#include "worker/session_client.h"
#include "worker/worker_addresses.h"

namespace tensorferry {

// Of shards or paged tensors.
template <typename Tensors>
std::vector<MutableBytes> GpuExtentsOf(const Tensors& tensors) {
  std::vector<MutableBytes> extents;
  for (const auto& tensor : tensors) {
    if (tensor.gpu != nullptr) extents.push_back(tensor.extent);
  }
  return extents;
}

// Owns the parts of one worker, connects its control plane to its data plane, and starts and stops
// them in order. The Worker and everything made from it share it. Any thread may call it.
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
  absl::Duration TimeoutOf(const std::optional<absl::Duration>& timeout) const {
    return timeout.value_or(timeout_);
  }
  size_t allocation_limit() const override { return allocation_limit_; }
  const ForkGuard& fork_guard() const { return fork_guard_; }
  const std::shared_ptr<ProgressEngine>& engine() const override { return engine_; }
  const DeviceManager& devices() const override { return devices_; }
  const Transports& transports() const { return links_.transports(); }
  HeartbeatClient& heartbeat() { return *heartbeat_; }
  DirectoryClient& directory() { return heartbeat_->directory(); }
  std::stop_token draining() const override { return draining_.get_token(); }
  std::stop_token stopping() const { return stopping_.get_token(); }
  MasterClient& master() override { return master_; }
  const v1::Caller& caller() const override { return heartbeat_->caller(); }
  SessionManager& sessions() { return sessions_; }  // Its methods need the engine lock.
  LinkManager& links() { return links_; }           // Its methods need the engine lock.
  SessionClient& session_client() { return *session_client_; }
  // Stop joins these once the sessions have ended, so start one only while its session is open.
  const std::shared_ptr<ThreadPool>& delta_threads() const { return delta_threads_; }
  ThreadPool& fetch_threads() { return *fetch_threads_; }

  // Runs a PeerUnmapping, and waits for it.
  void UnmapInPeers(const std::vector<MutableBytes>& extents);

  absl::StatusOr<JobSession> JoinJob(const v1::Job& job, const WaitLimit& wait_limit) override;
  void Release(uint64_t handle) override { session_client_->Release(handle); }

  // As in Worker. StopSoon has the "ferry-stop" thread call Stop, and does not wait.
  void Shutdown();
  absl::Status failure() const { return graceful_stop_.failure(); }
  void Stop();
  void StopSoon() { graceful_stop_.Proceed(absl::OkStatus(), /*drain=*/false); }
  bool AwaitStop(absl::Duration timeout) const { return server_.AwaitStop(timeout); }

 private:
  absl::Status Serve(const WorkerAddresses& addresses, const WorkerOptions& options,
                     const Trust& trust, const WaitLimit& wait_limit);
  void Drain(const WaitLimit& wait_limit);
  v1::DescribeWorkerResponse Describe();
  std::string DescribeMetrics();

  // The heartbeat client calls these, one at a time.
  void OnRegistered(Nanos heartbeat_timeout) override;
  void OnTraced(uint64_t trace_id) override;
  absl::Status OnSessionUpdate(const v1::MemberNews& news) override;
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
  std::optional<HeartbeatClient> heartbeat_;  // Serve makes these two, once it has an address.
  std::optional<SessionClient> session_client_;
  // Each fetch has a thread. They are reused, since every new one may leave freed memory in another
  // of malloc's arenas.
  const std::shared_ptr<ThreadPool> fetch_threads_ =
      std::make_shared<ThreadPool>("ferry-fetch", INT_MAX, ThreadPool::WhenExhausted::kFail);
  const std::shared_ptr<ThreadPool> delta_threads_ =
      std::make_shared<ThreadPool>("ferry-delta", std::min(UsableCores(), 8));
  std::optional<TaskRunner> task_runner_;

  Mutex stop_mutex_;  // Held throughout Stop, so that a second caller waits for the first.
  std::stop_source draining_;
  std::stop_source stopping_;
  GracefulStop graceful_stop_;  // Last, since its thread uses the rest.
};

}  // namespace tensorferry
