#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <thread>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "base/mutex.h"
#include "control/client/master_client.h"
#include "control/monitoring/step_counts.h"
#include "control/sessions/placed_graph.h"
#include "control/worker/directory_client.h"
#include "proto/control.pb.h"

namespace tensorferry {

// Keeps a worker registered with the master, on the "ferry-heartbeat" thread, and passes on the
// master's notifications. It also makes the worker's session calls, which carry the same
// unconfirmed state as heartbeats. WorkerRuntime owns it. Any thread may call it.
class HeartbeatClient {
 public:
  // Called one at a time: by Start, and then on the heartbeat thread.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void OnRegistered(Nanos heartbeat_timeout) = 0;
    virtual void OnTraced(uint64_t /*trace_id*/) {}
    // An error makes the worker leave that session.
    virtual absl::Status OnSessionUpdate(const v1::MemberNews& news) = 0;
    virtual void OnReset(const v1::ResourceReset& reset) = 0;
    // The master has dropped this worker, which ends all of its memberships.
    virtual void OnForgotten(const absl::Status& reason) = 0;
    // The worker must stop: gracefully if `failure` is OK, as when the master asks, or else at
    // once.
    virtual void OnDismissed(const absl::Status& failure) = 0;
  };

  // `watchdog` is how long the master may stay silent.
  HeartbeatClient(MasterClient& master, v1::Worker self, std::string key, Listener& listener,
                  Nanos watchdog = kNever.time_since_epoch());
  ~HeartbeatClient() { Stop(); }

  // Call it before Start.
  void Advertise(OpSignatures ops, std::string metrics_address = {}) {
    ops_ = std::move(ops);
    metrics_address_ = std::move(metrics_address);
  }
  // Registers, and starts the heartbeats.
  absl::Status Start(const WaitLimit& wait_limit);
  // Unregisters. It may be repeated, from one thread at a time.
  void Stop();

  // Returns the member id. The session itself comes through OnSessionUpdate, possibly later.
  absl::StatusOr<uint64_t> Join(const std::string& session, const v1::SessionConfig& config,
                                const WaitLimit& wait_limit);
  absl::Status Barrier(uint64_t member_id, const std::string& name, const std::string& job,
                       uint32_t count, const WaitLimit& wait_limit);
  absl::StatusOr<v1::StepPlan> PlanStep(v1::PlanStepRequest request, const WaitLimit& wait_limit);
  // Sends what NoteLeaving recorded. If that fails, a later heartbeat sends it.
  void TellLeavings();

  // These do not block.
  void NoteLeaving(uint64_t member_id, const std::string& reason);
  // Asks to be told of the session's other members.
  void Follow(uint64_t member_id);
  void TurnLameDuck();
  void CountStep(uint64_t member_id, Nanos latency, bool failed);
  uint64_t CountMissedHeartbeats();
  const v1::Caller& caller() const { return caller_; }
  DirectoryClient& directory() { return directory_; }

 private:
  absl::Status Register(const WaitLimit& wait_limit);
  void Unregister();
  void Run(const std::stop_token& stop);
  absl::Status SendHeartbeat(const WaitLimit& wait_limit);
  void ApplyNotifications(const v1::HeartbeatResponse& response);
  void NoteAnswer();
  void Forget(const absl::Status& reason);
  // Calls the master with the unconfirmed leavings and steps added to `request`.
  template <typename Request>
  auto CallWithLeavings(Request request, const WaitLimit& wait_limit);

  MasterClient& master_;
  const v1::Worker self_;
  v1::Caller caller_;
  OpSignatures ops_;
  std::string metrics_address_;
  Listener& listener_;
  const Nanos watchdog_;
  DirectoryClient directory_{master_, caller_};

  // Only Start, and then the heartbeat thread, use these.
  bool registered_ = false;
  bool dismissed_ = false;
  Nanos heartbeat_timeout_{};
  uint64_t seen_sequence_ = 0;

  Mutex mutex_;
  std::map<uint64_t, std::string> unconfirmed_leavings_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, v1::Standing> standings_ ABSL_GUARDED_BY(mutex_);
  std::set<uint64_t> unconfirmed_standings_ ABSL_GUARDED_BY(mutex_);
  StepReporter steps_ ABSL_GUARDED_BY(mutex_);
  bool lame_duck_ ABSL_GUARDED_BY(mutex_) = false;
  Nanos heartbeat_interval_ ABSL_GUARDED_BY(mutex_) = std::chrono::seconds(1);
  Instant answered_at_ ABSL_GUARDED_BY(mutex_) = kNever;
  uint64_t missed_before_ ABSL_GUARDED_BY(mutex_) = 0;  // Up to answered_at_.
  // Cancels the waiting heartbeat, so that the next one can report a change at once.
  std::stop_source interrupt_ ABSL_GUARDED_BY(mutex_);

  std::jthread thread_;
};

}  // namespace tensorferry
