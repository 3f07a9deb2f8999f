#pragma once

#include <memory>
#include <thread>

#include "base/mutex.h"
#include "control/master/master_core.h"

namespace tensorferry {

// Runs a MasterCore: it serves the core's methods over gRPC, ticks it from a clock thread, and has
// the mutex that guards it. The public Master owns it. Any thread may call it.
class MasterServer {
 public:
  explicit MasterServer(const MasterSettings& settings);
  ~MasterServer();

  // Start and Stop may be repeated, but a server that has stopped cannot start again.
  absl::Status Start();
  void Stop();
  bool AwaitStop(absl::Duration timeout) const;
  // Call it after Start. Returns the bound port.
  absl::StatusOr<int> ServeMetrics(const HostPort& address);
  // OK unless the watchdog stopped the master.
  absl::Status failure() const;
  const HostPort& address() const;

 private:
  struct Grpc;  // Keeps gRPC's headers out of this one.

  template <typename Request, typename Method>
  void Serve(const Method& method);
  bool NeedsDispatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunClock();
  bool Tick();
  void DispatchJobsUntil(Instant next_tick);

  const Nanos tick_;
  mutable Mutex mutex_;
  CondVar wake_clock_;
  MasterCore core_ ABSL_GUARDED_BY(mutex_);
  Instant rest_until_ ABSL_GUARDED_BY(mutex_);
  const std::unique_ptr<Grpc> grpc_;
  std::jthread clock_thread_;
};

}  // namespace tensorferry
