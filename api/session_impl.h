#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "api/callable_cache.h"
#include "api/session_ref.h"
#include "base/status.h"
#include "tensorferry/session.h"

namespace tensorferry {

// One hold on a worker session.
class Session::Impl {
 public:
  Impl(std::shared_ptr<WorkerRuntime> runtime, const WorkerRuntime::Hold& hold, std::string name)
      : runtime(std::move(runtime)),
        handle(hold.handle),
        name(std::move(name)),
        worker_name(hold.worker_name) {}
  ~Impl() { Leave(); }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  void Leave() {
    if (!left_.exchange(true)) runtime->Release(handle);
  }

  // Calls `use` on the worker session, under the engine's lock, unless this hold is over.
  template <typename Use>
  absl::Status With(Use use) const {
    FERRY_RETURN_IF_ERROR(runtime->fork_guard().Check());
    const ProgressEngine::Lock lock(*runtime->engine());
    FERRY_ASSIGN_OR_RETURN(WorkerSession * session, runtime->sessions().Find(handle));
    if (left_) return absl::CancelledError("this hold on the session was given up");
    return use(*session);
  }

  absl::StatusOr<SessionAnchor> Anchor() const {
    SessionAnchor anchor{runtime, handle, nullptr};
    FERRY_RETURN_IF_ERROR(With([&](const WorkerSession& session) {
      anchor.port = session.rendezvous->port();
      return absl::OkStatus();
    }));
    return anchor;
  }

  // Has `begin` start the operation, or else fails it with `status` or whatever stands in the way.
  template <typename Begin>
  void Start(Operation& operation, absl::Status status, const std::string& peer,
             std::optional<absl::Duration> timeout, Begin begin) const {
    if (status.ok()) {
      status = With([&](WorkerSession& session) {
        return begin(*session.rendezvous, timeout.value_or(runtime->timeout()));
      });
    }
    if (!status.ok()) operation.Refuse(status, peer, name);
  }

  // With no tensors, these end the stream and allocate.
  template <typename... Tensors>
  Future<void> Send(std::string_view key, const SendOptions& options,
                    const Tensors&... tensors) const;
  template <typename... Tensors>
  Future<Message> Recv(std::string_view key, const RecvOptions& options,
                       const Tensors&... out) const;
  // Without `out`, it allocates.
  Future<Fetched> Fetch(std::string_view published, const ShardGroup* out,
                        const FetchOptions& options) const;

  const std::shared_ptr<WorkerRuntime> runtime;
  const uint64_t handle;
  const std::string name;
  const std::string worker_name;
  std::atomic<bool> closed = false;  // By this hold.
  CallableCache callables;

 private:
  std::atomic<bool> left_ = false;
};

}  // namespace tensorferry
