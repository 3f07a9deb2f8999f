#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "base/mutex.h"
#include "base/text.h"
#include "runtime/rendezvous/send_operation.h"
#include "runtime/weights/fetch/read_task.h"
#include "runtime/weights/publish/publishing.h"
#include "tensorferry/session.h"
#include "tensorferry/step.h"
#include "worker/worker_runtime.h"

namespace tensorferry {

template <typename T>
typename Future<T>::Result WaitOrCancel(const Future<T>& future, const std::stop_token& cancel) {
  const std::stop_callback on_cancel(cancel, [&] { future.Cancel(); });
  return future.Wait();
}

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
    return {engine(), runtime->sessions(), runtime->directory(),    handle,
            port,     runtime->stopping(), runtime->delta_threads()};
  }
  absl::StatusOr<WorkerSession*> Find() const REQUIRES_ENGINE {
    return runtime->sessions().Find(handle);
  }

  std::shared_ptr<WorkerRuntime> runtime;
  uint64_t handle = 0;
  std::shared_ptr<SessionPort> port;
};

// An LRU cache of the callables that one Session's Run has made. Any thread may call it.
class CallableCache {
 public:
  // Null if there is none.
  std::shared_ptr<const Callable> Find(const StepSpec& spec) {
    const MutexLock lock(mutex_);
    const auto found = Locate(spec);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void Put(const StepSpec& spec, std::shared_ptr<const Callable> callable) {
    Entries dropped;  // Destroyed after the unlock, since a callable's end takes the engine lock.
    const MutexLock lock(mutex_);
    if (const auto old = Locate(spec); old != entries_.end())
      dropped.splice(dropped.end(), entries_, old);
    entries_.emplace_front(spec, std::move(callable));
    if (entries_.size() > kMaxEntries) dropped.splice(dropped.end(), entries_, --entries_.end());
  }

 private:
  using Entries = std::list<std::pair<StepSpec, std::shared_ptr<const Callable>>>;
  static constexpr size_t kMaxEntries = 64;

  Entries::iterator Locate(const StepSpec& spec) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::find_if(entries_.begin(), entries_.end(), [&](const auto& entry) {
      const StepSpec& known = entry.first;
      return std::tie(known.fetches, known.targets, known.feeds) ==
             std::tie(spec.fetches, spec.targets, spec.feeds);
    });
  }

  Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // The most recently used first.
};

// One hold on a worker session, owned by a Session. Any thread may call it.
class Session::Impl {
 public:
  Impl(std::shared_ptr<WorkerRuntime> runtime, const SessionClient::Hold& hold, std::string name)
      : ref{std::move(runtime), hold.handle, hold.port},
        name(std::move(name)),
        worker_name(hold.worker_name) {}
  ~Impl() { Leave(); }

  void Leave() {
    if (!left_.exchange(true)) ref.client().Release(ref.handle);
  }

  // Calls `use` on the worker session under the engine lock, or says why this hold is over.
  template <typename Use>
  absl::Status With(Use use) const {
    FERRY_RETURN_IF_ERROR(ref.CheckProcess());
    const ProgressEngine::Lock lock(*ref.engine());
    FERRY_ASSIGN_OR_RETURN(WorkerSession * session, ref.Find());
    if (left_) return absl::CancelledError("this hold on the session was given up");
    if constexpr (std::is_void_v<decltype(use(*session))>) {
      use(*session);
      return absl::OkStatus();
    } else {
      return use(*session);
    }
  }
  absl::Status CheckOpen() const {
    return With([](const WorkerSession&) {});
  }
  // Puts "<what> in session <name>" before an error.
  template <typename... Parts>
  absl::Status InContext(const absl::Status& status, const Parts&... what) const {
    if (status.ok()) return status;
    return WithContext(absl::StrCat(what..., " in session ", Quoted(name)), status);
  }

  // Calls `begin` under the engine lock to start the operation. If `status`, the session or `begin`
  // gives an error, the operation fails with that instead.
  template <typename Begin>
  void Start(Operation& operation, absl::Status status, const std::string& peer,
             std::optional<absl::Duration> timeout, Begin begin) const {
    if (status.ok()) {
      status = With([&](WorkerSession& session) REQUIRES_ENGINE {
        return begin(*session.rendezvous, ref.TimeoutOf(timeout));
      });
    }
    if (!status.ok()) operation.Refuse(status, peer, name);
  }

  // Gives the send its tensors, and checks it.
  template <typename Options, typename... Tensors>
  absl::Status Prepare(SendOperation& send, const Options& options,
                       const Tensors&... tensors) const {
    FERRY_RETURN_IF_ERROR(ref.CheckProcess());
    if constexpr (sizeof...(tensors) > 0) {
      Locator locator(ref.runtime->devices());
      FERRY_RETURN_IF_ERROR(send.SetTensors(tensors..., locator));
      FERRY_RETURN_IF_ERROR(send.SetStructure(options.structure));
      if (locator.has_events(options.stream)) {
        FERRY_ASSIGN_OR_RETURN(send.payload.earlier_work, locator.RecordEvents(options.stream));
      }
    }
    return send.envelope.CheckLimits();
  }

  template <typename Tensors>
  Future<void> Broadcast(std::string_view key, const BroadcastOptions& options,
                         const Tensors& tensors) const;
  // With no tensors, Send ends the stream and Recv allocates.
  template <typename... Tensors>
  Future<void> Send(std::string_view key, const SendOptions& options,
                    const Tensors&... tensors) const;
  template <typename... Tensors>
  Future<Message> Recv(std::string_view key, const RecvOptions& options,
                       const Tensors&... out) const;
  // Without `out`, it allocates.
  Future<Fetched> Fetch(std::string_view published, const ShardGroup* out,
                        const FetchOptions& options) const;
  ReadRequest MakeReadRequest(std::string_view published, std::optional<int64_t> version,
                              std::optional<absl::Duration> timeout) const;
  // Gives the task's request its `out` or `device`, and starts it. After an error the task is done.
  absl::Status StartRead(const std::shared_ptr<ReadTask>& task, const ShardGroup* out,
                         const std::string& device, void* stream) const;
  // Has the master plan a step, and registers each part with its worker.
  absl::StatusOr<std::shared_ptr<Callable::Impl>> RegisterStep(
      const StepSpec& spec, const CallableOptions& options,
      v1::PlanStepRequest::Purpose purpose) const;

  const SessionRef ref;
  const std::string name;
  const std::string worker_name;
  std::atomic<bool> closed = false;  // By this hold.
  CallableCache callables;

 private:
  std::atomic<bool> left_ = false;
};

}  // namespace tensorferry
