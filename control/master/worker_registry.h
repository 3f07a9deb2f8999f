#pragma once

#include "base/device_name.h"
#include "control/master/worker_notifier.h"
#include "control/rpc/protocol.h"

namespace tensorferry {

// The master's list of live workers. It registers them, and removes those that stop, miss their
// heartbeats or whose port closes. MasterCore owns it. It runs under the master's mutex.
class WorkerRegistry {
 public:
  struct Entry {
    v1::Worker worker;
    std::string key;
    google::protobuf::RepeatedPtrField<v1::OpSignature> ops;
    bool lame_duck = false;  // It has asked to stop.
    bool dismissed = false;  // It has been told to stop.
    std::string metrics_address = {};
    WorkerName name = {};
  };
  using OnRemoved = std::function<void(uint64_t incarnation, bool died, const std::string& reason)>;

  WorkerRegistry(Nanos interval, int misses) : interval_(interval), timeout_(interval * misses) {}
  void set_on_removed(OnRemoved on_removed) { on_removed_ = std::move(on_removed); }
  WorkerNotifier& notifier() { return notifier_; }

  // If the name is in use, the call waits up to one timeout for its holder to be removed.
  void Register(const v1::RegisterRequest& request, const RpcContext& rpc,
                Reply<v1::RegisterResponse> reply);
  // Adds a worker that the journal lists. It must still register again.
  void Restore(const Entry& entry, Instant now);
  void Unregister(const v1::Caller& caller);
  void Heartbeat(const v1::HeartbeatRequest& request, const RpcContext& rpc,
                 Reply<v1::HeartbeatResponse> reply);
  void Dismiss(uint64_t incarnation);

  // Checks the caller's key. NOT_FOUND tells a worker to register again.
  absl::StatusOr<const Entry*> Find(const v1::Caller& caller) const;
  // These return null if there is no such worker.
  const Entry* Find(uint64_t incarnation) const;
  const Entry* Find(const WorkerName& name) const;
  std::vector<const Entry*> List() const;  // In order of name.
  Nanos timeout() const { return timeout_; }
  uint64_t lost() const { return lost_; }
  uint64_t missed_heartbeats() const { return missed_heartbeats_; }

  // A broken connection is no proof of death, but a port that used to listen and now refuses is.
  // The registry decides which ports are due, and PortProbes tries them.
  enum class Port { kListens, kRefuses, kUnknown };
  void OnHeartbeatDropped(const v1::Caller& caller);
  std::vector<const v1::Worker*> TakeDueProbes(Instant now);
  void OnProbed(uint64_t incarnation, Port port);

  // Call it many times in each interval. Heartbeats that came after `caught_up` may still be
  // unread, and an overloaded master must not take that for silence.
  void Tick(Instant now, Instant caught_up = kNever);
  void Shutdown();

 private:
  struct Record : Entry {
    bool restored = false;  // From the journal, and not registered since.
    Instant heard;          // Moved forward by the time in which the master could not listen.
    Instant last_call;
    Instant answered_at;
    bool late = false;
    uint64_t missed = 0;  // Heartbeats, since it was last heard.
    // Until one probe has reached the port, a refusal may only be a firewall's.
    bool listened = false;
    Instant next_reach_check = kNever;
    Instant probe_at = kNever;  // Set while the next heartbeat is awaited.
  };
  struct PendingRegistration {
    v1::RegisterRequest request;
    WorkerName name;
    Instant deadline;
    // A holder of the name that still calls after this is alive. Time alone proves nothing, since
    // a busy master is late to declare a death.
    Instant holder_dead_by;
    Reply<v1::RegisterResponse> reply;
    std::stop_token dropped;
  };

  absl::Status Check(const v1::RegisterRequest& request) const;
  bool TryAnswer(const PendingRegistration& pending, Instant now);
  void Remove(uint64_t incarnation, bool died, const std::string& reason);

  const Nanos interval_;
  const Nanos timeout_;
  OnRemoved on_removed_;
  WorkerNotifier notifier_;
  absl::node_hash_map<uint64_t, Record> records_;  // By incarnation.
  std::map<WorkerName, uint64_t> by_name_;
  std::list<PendingRegistration> pending_;
  std::optional<Instant> last_tick_;
  uint64_t lost_ = 0;
  uint64_t missed_heartbeats_ = 0;
  // The time of the latest answer that a worker promptly followed with a heartbeat. It shows how
  // far a master that is never idle has caught up.
  Instant echoed_;
};

}  // namespace tensorferry
