#pragma once

#include <memory>
#include <optional>

#include "runtime/weights/publish/publishing.h"
#include "worker/worker_runtime.h"

namespace tensorferry {

// Refers to one worker's part of a session without holding the session open. Pools, publications
// and callables each keep a copy. It keeps the WorkerRuntime alive, and any thread may use it.
struct SessionRef {
  const std::shared_ptr<ProgressEngine>& engine() const { return runtime->engine(); }
  SessionClient& client() const { return runtime->session_client(); }
  bool forked() const { return runtime->fork_guard().forked(); }
  absl::Status CheckProcess() const { return runtime->fork_guard().Check(); }
  absl::Duration TimeoutOf(const std::optional<absl::Duration>& timeout) const {
    return runtime->TimeoutOf(timeout);
  }
  MemberContext context() const {
    return {engine(), runtime->sessions(), runtime->directory(), handle, port, runtime->stopping()};
  }
  absl::StatusOr<WorkerSession*> Find() const REQUIRES_ENGINE {
    return runtime->sessions().Find(handle);
  }

  // Begins the operation, and waits for it.
  absl::Status Run(const std::shared_ptr<Operation>& operation, const std::string& peer,
                   const CallOptions& options) const {
    FERRY_RETURN_IF_ERROR(CheckProcess());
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
