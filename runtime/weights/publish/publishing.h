// Offering a version and taking it back, in step with the master's directory.
#pragma once

#include <memory>

#include "base/status.h"
#include "control/worker/directory_client.h"
#include "runtime/session/session_manager.h"
#include "runtime/weights/publish/offered_version.h"

namespace tensorferry {

// One worker's part of one session, for code that blocks. Use it without the engine's lock.
struct MemberContext {
  // Calls `use` under the lock, unless the session is over.
  template <typename Use>
  absl::Status With(Use use) const {
    const ProgressEngine::Lock lock(*engine, callbacks);
    FERRY_ASSIGN_OR_RETURN(WorkerSession * session, sessions.Find(handle));
    return use(*session);
  }

  std::shared_ptr<ProgressEngine> engine;
  SessionManager& sessions;
  DirectoryClient& directory;
  uint64_t handle;
  std::shared_ptr<SessionPort> port;
  std::stop_token stopping;  // Of the worker.
  ProgressEngine::Callbacks callbacks = ProgressEngine::Callbacks::kRun;
};

// Returns its rank. After an error, retire it.
absl::StatusOr<uint64_t> Offer(const MemberContext& member,
                               const std::shared_ptr<OfferedVersion>& version,
                               const WaitLimit& wait_limit);

// A publisher's checked arguments.
struct PublishRequest {
  std::vector<LocalShard> shards;
  GpuEvents earlier_work;
  std::optional<SnapshotOptions> snapshot;  // Unset: borrow.
  std::optional<int> keep;
};

// Gives `version`, whose offer has its name and number, its shards, and offers it. Then it retires
// the versions beyond `keep`, without waiting for their readers. After an error, retire it.
absl::Status Publish(const MemberContext& member, const std::shared_ptr<OfferedVersion>& version,
                     PublishRequest request, const WaitLimit& wait_limit);

// Drains it for as long as `wait_limit` lasts, and returns once its memory is free. Repeatable.
void Retire(const MemberContext& member, const std::shared_ptr<OfferedVersion>& version,
            const WaitLimit& wait_limit);

}  // namespace tensorferry
