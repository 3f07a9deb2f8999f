#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/duplex.h"
#include "base/net/network.h"
#include "control/monitoring/profiler.h"
#include "control/security/trust.h"
#include "proto/control.pb.h"

namespace tensorferry {

// A worker's gRPC server, which also dials other workers to set up links. WorkerRuntime owns it.
// Any thread may call it.
class WorkerServer {
 public:
  using Stream = Duplex<v1::LinkSignal>;

  // These run on the server's thread.
  struct Handlers {
    std::function<void(std::shared_ptr<Stream>)> accept_link;
    std::function<v1::DescribeWorkerResponse()> describe;
  };

  WorkerServer(HostPort listen, Trust trust, Profiler::WithTimeline with_timeline = {});
  ~WorkerServer();

  absl::Status Start(Handlers handlers);
  // Call it after Start. Returns the bound port.
  absl::StatusOr<int> ServeMetrics(const HostPort& address, std::function<std::string()> metrics);
  // Sets the answer to health checks.
  void set_serving(bool serving);
  // Waits for a profiler's last call, and ends the metrics. Stop does so too.
  void StopMonitoring();
  // Close the dialled streams first.
  void Stop();
  bool AwaitStop(absl::Duration timeout) const;
  const HostPort& address() const;

  // Does not block: a failure to connect ends the stream.
  std::shared_ptr<Stream> DialLink(const std::string& address);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
