#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "control/master/worker_registry.h"
#include "control/sessions/session_record.h"
#include "control/storage/journal.h"

namespace tensorferry {

// The master's sessions. Each change is stored in the journal, applied, and sent to the members
// that it concerns. MasterCore owns it. It runs under the master's mutex.
class SessionTable {
 public:
  // Called just before the member `who` is removed, or the whole session if `who` is empty.
  using DepartureObserver =
      std::function<void(const SessionRecord&, const std::string& who, const std::string& how)>;

  explicit SessionTable(WorkerRegistry& registry);
  void AddDepartureObserver(DepartureObserver observer) {
    observers_.push_back(std::move(observer));
  }

  // Loads `stored`, and writes all later changes to `journal`, which may be null.
  void Restore(std::unique_ptr<Journal> journal, const Transaction& stored, Instant now);

  const std::map<std::string, SessionRecord>& records() const { return records_; }
  // How many sessions have outlived their lease.
  uint64_t expired() const { return expired_; }
  // If `id` is not 0, the session must have that id too.
  absl::StatusOr<const SessionRecord*> Find(const std::string& name, uint64_t id = 0) const;
  // Null if there is no such membership.
  const SessionRecord* SessionOf(uint64_t incarnation, uint64_t member_id) const;
  absl::StatusOr<const SessionRecord*> SessionOfCaller(const v1::Caller& caller,
                                                       uint64_t member_id) const;
  // A session's members by their names in it, or all workers if `session` is empty.
  absl::StatusOr<std::map<WorkerName, const v1::Worker*>> ListWorkers(
      const std::string& session) const;

  // These return the incarnations of the workers that they notified.
  using Notified = std::vector<uint64_t>;
  // Changes nothing if it cannot be stored.
  absl::StatusOr<Notified> Commit(const Transaction& transaction);
  // Applies a change that cannot be refused, such as a death, and stores it when possible.
  Notified Force(const Transaction& transaction);
  // Ends those of the worker's memberships that still exist.
  Notified ApplyLeaving(uint64_t incarnation,
                        const google::protobuf::RepeatedPtrField<v1::Leaving>& left);

  // These take what a registered worker reports of its sessions.
  void OnHeartbeat(const v1::HeartbeatRequest& heartbeat);
  void AddStepReports(const v1::Caller& caller, const StepReports& reports);
  v1::RenewSessionsResponse Renew(const v1::RenewSessionsRequest& request, Instant now);
  // Collects the sessions whose lease has run out.
  void Tick(Instant now);
  // Releases the state folder.
  void Shutdown() { journal_.reset(); }

  static SessionChange Ending(const SessionRecord& record, std::string reason) {
    return {.session_id = record.id(), .ended = std::move(reason)};
  }

 private:
  void OnWorkerRemoved(uint64_t incarnation, bool died, const std::string& reason);
  void Acknowledge(uint64_t incarnation, const v1::Standing& standing);
  Notified Depart(const SessionRecord& record, SessionChange::Departure departure);
  Notified Apply(const Transaction& transaction);
  void Apply(const SessionChange& change, Notified& notified);
  void EndMembership(const SessionRecord::Member& member, const std::string& reason);

  WorkerRegistry& registry_;
  std::vector<DepartureObserver> observers_;
  std::unique_ptr<Journal> journal_;
  std::map<std::string, SessionRecord> records_;
  std::map<uint64_t, SessionRecord*> by_id_;
  std::map<std::pair<uint64_t, uint64_t>, SessionRecord*> memberships_;  // By incarnation and id.
  uint64_t expired_ = 0;
  Instant now_;  // As of the last tick.
};

}  // namespace tensorferry
