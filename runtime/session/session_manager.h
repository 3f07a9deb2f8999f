#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "devices/device_manager.h"
#include "proto/control.pb.h"
#include "runtime/pools/lease_renewer.h"
#include "runtime/pools/pool_table.h"
#include "runtime/rendezvous/rendezvous_manager.h"
#include "runtime/session/membership.h"
#include "runtime/weights/publish/publication_table.h"
#include "tensorferry/session.h"

namespace tensorferry {

// The membership changes that one MemberWatch has yet to read. The watch owns it.
struct ChangeQueue {
  static constexpr size_t kMaxSize = 100'000;

  void Add(const MemberChange& change) REQUIRES_ENGINE {
    overflowed |= changes.size() == kMaxSize;
    if (!overflowed) changes.push_back(change);
  }

  std::deque<MemberChange> changes GUARDED_BY_ENGINE;
  bool overflowed GUARDED_BY_ENGINE = false;
};

// A join that is waiting for members, for status reports.
struct MemberWait {
  std::map<std::string, int> wanted;
  Instant since = Now();
};

// One worker's state in one session. SessionManager owns it and gives it out under the engine lock.
struct WorkerSession {
  // The wait stays in `member_waits` for as long as the caller keeps the result.
  std::shared_ptr<const MemberWait> NoteMemberWait(const std::map<std::string, int>& wanted) {
    auto wait = std::make_shared<const MemberWait>(MemberWait{wanted});
    std::erase_if(member_waits, [](const auto& earlier) { return earlier.expired(); });
    member_waits.push_back(wait);
    return wait;
  }

  std::string name;
  DeviceManager devices;
  Rendezvous* rendezvous = nullptr;
  std::unique_ptr<PoolTable> pools = {};
  std::unique_ptr<LeaseRenewer> lease_renewer = {};
  std::unique_ptr<PublicationTable> publications = {};
  std::unique_ptr<CallService> graphs = {};
  uint64_t id = 0;  // The master's id for the session.
  Membership membership = {};
  std::vector<std::weak_ptr<ChangeQueue>> watchers = {};
  std::vector<std::weak_ptr<const MemberWait>> member_waits = {};
  int holders = 0;             // How many Session objects refer to it.
  std::stop_source left = {};  // Requested when this worker leaves by its own choice.
};

struct WorkerSessionSpec {
  std::string name;
  WorkerName worker;  // What the session calls this worker.
  std::vector<DeviceId> devices;
  Resources resources = Resources::kPrivate;
};

// Owns a worker's sessions, by handle, which is the worker's member id in that session. The worker
// owns the manager and uses it under the engine lock.
class SessionManager {
 public:
  // The default session always exists, on the worker's own devices.
  static constexpr uint64_t kDefaultHandle = 0;

  SessionManager(std::shared_ptr<ProgressEngine> engine, RendezvousManager& rendezvous,
                 DeviceManager devices);

  // Called with the handle of each session that ends.
  void set_on_deleted(std::function<void(uint64_t)> callback) { on_deleted_ = std::move(callback); }

  // Makes each later session's `graphs`.
  using MakeService = std::function<std::unique_ptr<CallService>(Rendezvous&)>;
  void set_make_graphs(MakeService make) { make_graphs_ = std::move(make); }

  absl::Status Create(uint64_t handle, const WorkerSessionSpec& spec) REQUIRES_ENGINE;
  // Creates the session if need be, and brings its membership up to date.
  absl::Status Apply(uint64_t handle, const v1::SessionUpdate& update) REQUIRES_ENGINE;
  // For a session that is over, the error says why.
  absl::StatusOr<WorkerSession*> Find(uint64_t handle) const REQUIRES_ENGINE;
  // Ignores the default session. Deleting an unknown handle prevents its later creation.
  // Drop the result after the lock, because its resources' destructors may be users' code.
  [[nodiscard]] std::shared_ptr<WorkerSession> Delete(uint64_t handle, const Ending& ending)
      REQUIRES_ENGINE;
  // These leave the dropping to the callback thread, for threads that must not run users' code.
  void DeleteInBackground(uint64_t handle, const Ending& ending) REQUIRES_ENGINE;
  void DeleteAll(const Ending& ending) REQUIRES_ENGINE;
  // Clears resources on the worker's own devices, which non-isolated sessions share.
  void ClearContainers(const v1::ResourceReset& reset) REQUIRES_ENGINE;

  // Sorted by name, without the default one.
  std::vector<const WorkerSession*> List() const REQUIRES_ENGINE;

 private:
  void Add(uint64_t handle, std::string name, DeviceManager devices) REQUIRES_ENGINE;

  const std::shared_ptr<ProgressEngine> engine_;
  RendezvousManager& rendezvous_;
  std::function<void(uint64_t)> on_deleted_;
  MakeService make_graphs_;
  std::map<uint64_t, std::shared_ptr<WorkerSession>> sessions_;
};

}  // namespace tensorferry
