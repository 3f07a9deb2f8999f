#pragma once

#include <cstdint>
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
#include "runtime/session/change_queue.h"
#include "runtime/session/membership.h"
#include "runtime/weights/publish/publication_table.h"

namespace tensorferry {

// A join that waits for members.
struct MemberWait {
  std::map<std::string, int> wanted;
  Instant since = Now();
};

// One worker's part of a session.
struct WorkerSession {
  // It is among `member_waits` while the result lives.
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
  uint64_t id = 0;  // The session's, at the master.
  Membership membership = {};
  std::vector<std::weak_ptr<ChangeQueue>> watchers = {};
  std::vector<std::weak_ptr<const MemberWait>> member_waits = {};
  int holders = 0;             // The Session objects on it.
  std::stop_source left = {};  // Requested when this worker leaves by its own choice.
};

struct WorkerSessionSpec {
  std::string name;
  WorkerName worker;  // What the session calls this worker.
  std::vector<DeviceId> devices;
  Resources resources = Resources::kPrivate;
};

// A worker's sessions by handle, which is its member id at the master. Used under the engine's
// lock.
class SessionManager {
 public:
  // Always there, on the worker's own devices.
  static constexpr uint64_t kDefaultHandle = 0;

  SessionManager(std::shared_ptr<ProgressEngine> engine, RendezvousManager& rendezvous,
                 DeviceManager devices);

  // Called with the handle of each session that ends.
  void set_on_deleted(std::function<void(uint64_t)> callback) { on_deleted_ = std::move(callback); }

  // Makes each later session's `graphs`.
  using MakeService = std::function<std::unique_ptr<CallService>(Rendezvous&)>;
  void set_make_graphs(MakeService make) { make_graphs_ = std::move(make); }

  absl::Status Create(uint64_t handle, const WorkerSessionSpec& spec);
  // Creates the session if need be, and brings its membership up to date.
  absl::Status Apply(uint64_t handle, const v1::SessionUpdate& update);
  // For a session that is over, the error says why.
  absl::StatusOr<WorkerSession*> Find(uint64_t handle) const;
  // Spares the default session. An unknown handle is fine, and can then never be created.
  void Delete(uint64_t handle, const Ending& ending);
  void DeleteAll(const Ending& ending);
  // Of the worker's own devices, which shared sessions borrow.
  void ClearContainers(const v1::ResourceReset& reset);

  // By name, without the default one.
  std::vector<const WorkerSession*> List() const;

 private:
  void Add(uint64_t handle, std::string name, DeviceManager devices);

  const std::shared_ptr<ProgressEngine> engine_;
  RendezvousManager& rendezvous_;
  std::function<void(uint64_t)> on_deleted_;
  MakeService make_graphs_;
  std::map<uint64_t, std::shared_ptr<WorkerSession>> sessions_;
};

}  // namespace tensorferry
