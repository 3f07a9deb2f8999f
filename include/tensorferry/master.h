#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/options.h"

namespace tensorferry {

struct MasterOptions;

namespace internal {
TENSORFERRY_API MasterOptions MasterDefaults();
}  // namespace internal

// A member that you leave out takes the TENSORFERRY_* variable of the `master` command's flag, if
// that is set.
struct MasterOptions {
  // Port 0 takes a free one. Unset: 127.0.0.1:7420.
  std::string listen = internal::MasterDefaults().listen;
  Credentials credentials = Credentials::FromEnvironment();
  // With neither a token nor mutual TLS, trusts the host's other users, and allows listening beyond
  // loopback.
  bool insecure = internal::MasterDefaults().insecure;
  // A worker is removed after this many missed heartbeats in a row. Workers wait as long for a
  // silent peer. Unset: 5, at intervals of 1 s.
  absl::Duration heartbeat_interval = internal::MasterDefaults().heartbeat_interval;
  int heartbeat_misses = internal::MasterDefaults().heartbeat_misses;
  // For sessions that name no lease of their own. Unset: 60 s.
  absl::Duration session_lease = internal::MasterDefaults().session_lease;
  int max_sessions = internal::MasterDefaults().max_sessions;  // Unset: 10,000.
  // A folder in which sessions, datasets and jobs outlive the master. Unset: a restarted master
  // has none.
  std::string state_dir = internal::MasterDefaults().state_dir;
  // The master stops once nobody has called it for this long. Unset: never.
  absl::Duration watchdog = internal::MasterDefaults().watchdog;
  // Where to serve Prometheus's metrics, in plain HTTP: "HOST:PORT", or "HOST" for port 7421.
  std::string metrics = internal::MasterDefaults().metrics;
};

// Keeps track of workers and sessions on threads of its own, and never sees a tensor. Dropping it
// stops it. Any thread may call it.
class TENSORFERRY_API Master {
 public:
  // Returns once it serves.
  static absl::StatusOr<Master> Start(const MasterOptions& options = {});

  Master(Master&&) noexcept;
  Master& operator=(Master&&) noexcept;
  ~Master();

  const std::string& address() const;          // With the bound port.
  const std::string& metrics_address() const;  // Empty if it serves no metrics.

  // Repeatable. Transfers between connected workers go on.
  void Stop();
  // Whether the master stopped within `timeout`: by Stop, a client's call or its watchdog.
  bool AwaitStop(absl::Duration timeout = absl::InfiniteDuration()) const;
  // OK unless the watchdog stopped it.
  absl::Status failure() const;

 private:
  class Impl;
  explicit Master(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
