#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/options.h"

namespace tensorferry {

struct MasterOptions {
  std::string listen = "127.0.0.1:7420";  // Port 0 takes a free one.
  Credentials credentials = Credentials::FromEnvironment();
  // Allows listening beyond loopback with neither a token nor mutual TLS.
  bool insecure = false;
  // A worker is removed after this many missed heartbeats in a row. Workers wait as long for a
  // silent peer.
  absl::Duration heartbeat_interval = absl::Seconds(1);
  int heartbeat_misses = 5;
  // For sessions that name no lease of their own.
  absl::Duration session_lease = absl::Seconds(60);
  int max_sessions = 10'000;
  // A folder in which sessions, datasets and jobs outlive the master. Unset: a restarted master
  // has none.
  std::string state_dir = {};
  // The master stops once nobody has called it for this long.
  absl::Duration watchdog = absl::InfiniteDuration();
  // Where to serve Prometheus's metrics, in plain HTTP: "HOST:PORT", or "HOST" for port 7421.
  std::string metrics = {};
};

// Keeps track of workers and sessions, and never sees a tensor. Dropping it stops it.
class TENSORFERRY_API Master {
 public:
  // Returns once it serves.
  static absl::StatusOr<Master> Start(const MasterOptions& options = {});

  Master(Master&&) noexcept;
  Master& operator=(Master&&) noexcept;
  ~Master();

  const std::string& address() const;          // With the bound port.
  const std::string& metrics_address() const;  // Likewise; empty if it serves none.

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
