#pragma once

#include "control/master/master_core.h"

namespace tensorferry {

// Runs a MasterCore: it serves the core's methods over gRPC, ticks it from a clock thread, and has
// the mutex that guards it. The public Master owns it. Any thread may call it.
class MasterServer {
 public:
  explicit MasterServer(const MasterSettings& settings);
  ~MasterServer();

  // Repeatable, but not after Stop.
  absl::Status Start();
  // After Start. Returns the bound port.
  absl::StatusOr<int> ServeMetrics(const HostPort& address);
  // Repeatable.
  void Stop();
  bool AwaitStop(absl::Duration timeout) const;
  // OK unless the watchdog stopped it.
  absl::Status failure() const;
  const HostPort& address() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
