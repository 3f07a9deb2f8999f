#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"

#include "control/rpc/reply.h"
#include "proto/control.pb.h"

namespace tensorferry {

// Delivers the master's notifications ("news" in control.proto) to workers, by long polling.
//
// The master never calls a worker. Each worker keeps one heartbeat waiting here, which is answered
// as soon as there is a notification for it, and its next heartbeat confirms that it has acted. So
// a lost answer is sent again, and one frozen worker delays no other.
//
// WorkerRegistry owns it. It runs under the master's mutex. Workers are named by incarnation.
class WorkerNotifier {
 public:
  using Composer = std::function<v1::SessionUpdate(uint64_t worker, uint64_t member_id)>;
  // Gets the names of the workers that died or stayed silent.
  using OnConfirmed = std::function<void(const std::vector<std::string>& silent)>;

  // Updates are composed only when they are sent, so changes in quick succession travel as one.
  void set_composer(Composer compose) { compose_ = std::move(compose); }

  // These queue a notification, or drop it if the worker is gone. A change is held back until
  // `pace` has passed since the worker was last sent one. A membership keeps its first `reason`.
  void NotifyChanged(uint64_t worker, uint64_t member_id, Nanos pace = {});
  void NotifyEnded(uint64_t worker, uint64_t member_id, const std::string& reason);
  void NotifyReset(uint64_t worker, v1::ResourceReset reset);
  void NotifyShutdown(uint64_t worker);
  void Ping(uint64_t worker);  // An empty notification, to have something confirmed.
  // Calls `done` once `workers` have confirmed all that is queued for them, or at the deadline.
  // `purpose` is for the log.
  void AwaitConfirmation(const std::vector<uint64_t>& workers, std::string purpose,
                         const RpcContext& rpc, OnConfirmed done);

 private:
  friend class WorkerRegistry;  // It adds and removes workers, and passes on heartbeats and ticks.

  // When a thousand workers join at once, their updates list a million members, which takes seconds
  // to send. Without a limit, heartbeats would time out in the queue and be answered again forever.
  static constexpr int kMaxMembersPerTick = 10'000;
  static constexpr Nanos kLogSilenceEvery = std::chrono::seconds(10);

  struct Confirmation {
    absl::flat_hash_set<uint64_t> pending;
    std::vector<std::string> died;
    std::string purpose;
    Instant deadline;
    Instant next_log;
    OnConfirmed done;  // Null once called.
  };
  struct MemberChange {
    uint64_t sequence = 0;
    std::optional<std::string> ended;
  };
  // One worker's unconfirmed notifications.
  struct Queue {
    std::string name;
    Reply<v1::HeartbeatResponse> heartbeat;  // Null while none is waiting.
    Instant answer_by;
    Instant send_at = kNever;
    Instant changes_sent_at;
    uint64_t queued = 0;  // The sequence numbers of the last queued, sent and confirmed.
    uint64_t sent = 0;
    uint64_t confirmed = 0;
    bool shut_down = false;
    std::map<uint64_t, MemberChange> changes;                              // By member id.
    std::map<uint64_t, v1::ResourceReset> resets;                          // By sequence number.
    std::multimap<uint64_t, std::shared_ptr<Confirmation>> confirmations;  // Likewise.
  };

  void AddWorker(const v1::Worker& worker) { queues_[worker.incarnation()].name = worker.name(); }
  void RemoveWorker(uint64_t worker, bool died);
  // Takes the worker's confirmation, and keeps `reply` until `answer_by` at the latest.
  void HoldHeartbeat(uint64_t worker, uint64_t confirmed, Instant now, Instant answer_by,
                     Reply<v1::HeartbeatResponse> reply);
  // Answers the waiting heartbeat, if there is one, with `status` and no notification.
  void ReleaseHeartbeat(uint64_t worker, const absl::Status& status = absl::OkStatus());
  void SendDue(Instant now, bool master_is_busy);
  void ExpireConfirmations(Instant now);

  Queue* QueueOf(uint64_t worker);
  void Enqueue(uint64_t worker, Queue& queue, Instant send_at = {});
  void Send(uint64_t worker, Queue& queue);
  void Confirm(Confirmation& confirmation, uint64_t worker);
  void Conclude(Confirmation& confirmation);
  std::vector<std::string> Silent(const Confirmation& confirmation);

  Composer compose_;
  absl::node_hash_map<uint64_t, Queue> queues_;
  std::list<std::shared_ptr<Confirmation>> confirmations_;
  Instant last_tick_;
  int member_budget_ = kMaxMembersPerTick;  // What is left in this tick.
};

}  // namespace tensorferry
