#pragma once

#include <memory>
#include <optional>
#include <stop_token>

#include "base/status.h"
#include "runtime/session/session_port.h"
#include "runtime/weights/publish/publishing.h"
#include "worker/worker_runtime.h"

namespace tensorferry {

// Ties a pool or publication to its session without holding the session open.
struct SessionAnchor {
  const std::shared_ptr<ProgressEngine>& engine() const { return runtime->engine(); }
  bool forked() const { return runtime->fork_guard().forked(); }
  absl::Duration TimeoutOf(const std::optional<absl::Duration>& chosen) const {
    return chosen.value_or(runtime->timeout());
  }

  MemberContext member() const {
    return {engine(), runtime->sessions(), runtime->directory(), handle, port, runtime->stopping()};
  }

  // Under the engine's lock.
  absl::StatusOr<WorkerSession*> Find() const { return runtime->sessions().Find(handle); }

  // Begins the operation, and waits for it.
  absl::Status Run(const std::shared_ptr<Operation>& operation, const std::string& peer,
                   const CallOptions& options) const {
    FERRY_RETURN_IF_ERROR(runtime->fork_guard().Check());
    {
      const ProgressEngine::Lock lock(*engine());
      port->Begin(*operation, peer, TimeoutOf(options.timeout));
    }
    const std::stop_callback cancel(options.cancel, [&] { operation->Cancel(); });
    return operation->Wait(absl::InfiniteDuration());
  }

  std::shared_ptr<WorkerRuntime> runtime;
  uint64_t handle = 0;
  std::shared_ptr<SessionPort> port;
};

}  // namespace tensorferry
