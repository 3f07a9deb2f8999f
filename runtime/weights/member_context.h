#pragma once

#include <memory>
#include <type_traits>

#include "base/status.h"
#include "base/thread_pool.h"
#include "control/worker/directory_client.h"
#include "runtime/calls/peer_call.h"
#include "runtime/session/session_manager.h"

namespace tensorferry {

// How blocking code (publishing, retiring and fetching) reaches its session. Use it without the
// engine lock. What it refers to belongs to the worker, which must outlive it.
struct MemberContext {
  // Calls `use(session)` under the engine lock and returns its Status or value, or returns why the
  // session is over.
  template <typename Use, typename T = std::invoke_result_t<Use, WorkerSession&>>
  std::conditional_t<std::is_same_v<T, absl::Status>, T, absl::StatusOr<T>> With(Use use) const {
    const ProgressEngine::Lock lock(*engine);
    FERRY_ASSIGN_OR_RETURN(WorkerSession * session, sessions.Find(handle));
    return use(*session);
  }
  bool AllowsStaging() const {
    return With([](const WorkerSession& session)
                    REQUIRES_ENGINE { return session.rendezvous->allows_staging(); })
        .value_or(true);  // The next use of an ended session says why it ended.
  }
  std::shared_ptr<PeerCall> MakeCall(const v1::PeerRequest& request,
                                     const char* description = "read from") const {
    return std::make_shared<PeerCall>(engine, request.SerializeAsString(), description);
  }

  std::shared_ptr<ProgressEngine> engine;
  SessionManager& sessions;
  DirectoryClient& directory;
  uint64_t handle;
  std::shared_ptr<SessionPort> port;
  std::stop_token stopping;  // The worker's.
  std::shared_ptr<ThreadPool> delta_threads;
  bool may_poll = true;  // A fetch's thread leaves polling to whoever waits for the fetch.
};

}  // namespace tensorferry
