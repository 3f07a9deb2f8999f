#pragma once

#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/clock.h"
#include "base/network.h"

namespace tensorferry {

struct MasterSettings {
  HostPort listen;
  bool insecure = false;
  Nanos heartbeat_interval;
  int heartbeat_misses = 0;
  Nanos session_lease;
};

// Serves the roster and the session table over gRPC, and gives them their time.
class MasterServer {
 public:
  explicit MasterServer(const MasterSettings& settings);
  ~MasterServer();

  // Repeatable, but not after Stop.
  absl::Status Start();
  // Repeatable.
  void Stop();
  bool AwaitStop(absl::Duration timeout) const;
  const HostPort& address() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
