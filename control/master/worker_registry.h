#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"

#include "base/device_name.h"
#include "control/rpc/reply.h"
#include "proto/control.pb.h"

namespace tensorferry {

// The master's list of live workers, and its line to them.
//
// The master never calls a worker. Each always has a heartbeat waiting here, which is answered as
// soon as there is news for it; its next heartbeat confirms that it acted on that news. A lost
// answer is thus sent again, and one frozen worker delays no other.
//
// Not thread-safe. It has no clock of its own.
class WorkerRegistry {
 public:
  struct Entry {
    v1::Worker worker;
    std::string key;
    google::protobuf::RepeatedPtrField<v1::OpSignature> ops;
    bool lame_duck = false;
    bool dismissed = false;
    std::string metrics_address = {};
  };

  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void OnRemoved(uint64_t incarnation, bool died, const std::string& reason) = 0;
    // Asked when the news leaves, so that changes which come close together travel as one.
    virtual v1::SessionUpdate Compose(uint64_t incarnation, uint64_t member_id) = 0;
  };

  using OnConfirmed = std::function<void(const std::vector<std::string>& silent)>;

  WorkerRegistry(Nanos interval, int misses) : interval_(interval), timeout_(interval * misses) {}
  void set_observer(Observer& observer) { observer_ = &observer; }

  void Register(const v1::RegisterRequest& request, const CallTimes& times,
                Reply<v1::RegisterResponse> reply);
  // Takes back a worker that an earlier master knew.
  void Restore(const Entry& entry, Instant now);
  void Unregister(const v1::Caller& caller);
  void Heartbeat(const v1::HeartbeatRequest& request, const CallTimes& times,
                 Reply<v1::HeartbeatResponse> reply);

  // NOT_FOUND tells a worker to register again.
  absl::StatusOr<const Entry*> Find(const v1::Caller& caller) const;
  // Null if there is none.
  const Entry* Find(uint64_t incarnation) const;
  const Entry* Find(const WorkerName& name) const;
  Nanos timeout() const { return timeout_; }
  uint64_t lost() const { return lost_; }
  uint64_t missed_heartbeats() const { return missed_heartbeats_; }
  // In order of name.
  std::vector<const Entry*> List() const;

  // News. Those for a worker that is gone are dropped.
  // It waits until `pace` has passed since the worker was last told of a change.
  void TellChanged(uint64_t incarnation, uint64_t member_id, Nanos pace = {});
  // The first reason stays.
  void TellEnded(uint64_t incarnation, uint64_t member_id, const std::string& reason);
  void TellReset(uint64_t incarnation, v1::ResourceReset reset);
  void Dismiss(uint64_t incarnation);
  // Empty news, so that the worker has something to confirm.
  void Poke(uint64_t incarnation);
  // Calls `done` once these workers have confirmed their news so far, or at the deadline, with the
  // names of those that did not. `purpose` is for the log.
  void AwaitConfirmation(const std::vector<uint64_t>& incarnations, std::string purpose,
                         const CallTimes& times, OnConfirmed done);

  // A broken connection is no proof of death, but a port that used to listen and now refuses is.
  enum class Port { kListens, kRefuses, kUnknown };
  void OnHeartbeatDropped(const v1::Caller& caller);
  // The workers whose ports should be tried now.
  std::vector<const v1::Worker*> TakeDueProbes(Instant now);
  void OnProbed(uint64_t incarnation, Port port);

  // Call it many times in each interval. Heartbeats that came after `caught_up` may still be
  // unread, and an overloaded master must not take that for silence.
  void Tick(Instant now, Instant caught_up = kNever);
  // Answers everything that waits.
  void Shutdown();

 private:
  struct Confirmation {
    absl::flat_hash_set<uint64_t> pending;
    std::vector<std::string> died;
    std::string purpose;
    Instant deadline;
    Instant next_log;
    OnConfirmed done;  // Null once called.
  };

  struct MemberNews {
    uint64_t number = 0;
    std::optional<std::string> ended;
  };

  struct Record : Entry {
    WorkerName name;
    bool restored = false;  // And not registered since.
    Instant heard;
    bool late = false;
    uint64_t missed = 0;  // Heartbeats, since it was heard.
    Reply<v1::HeartbeatResponse> waiting_heartbeat;
    Instant answer_by;
    Instant answered_at;

    uint64_t news = 0;
    uint64_t sent_news = 0;
    uint64_t seen_news = 0;
    Instant news_due = kNever;
    Instant changes_sent_at;
    std::map<uint64_t, MemberNews> changes;                                // By member id.
    std::map<uint64_t, v1::ResourceReset> resets;                          // By news.
    std::multimap<uint64_t, std::shared_ptr<Confirmation>> confirmations;  // By the news awaited.

    Instant next_trial = kNever;
    bool listened = false;
    Instant probe_at = kNever;
  };

  // A registration under a name that may be in use.
  struct Claim {
    v1::RegisterRequest request;
    WorkerName name;
    Instant deadline;
    Reply<v1::RegisterResponse> reply;
    std::stop_token dropped;
  };

  absl::Status Check(const v1::RegisterRequest& request) const;
  // Whether the claim was answered.
  bool Settle(const Claim& claim, Instant now);
  Record* RecordOf(uint64_t incarnation);
  void Remove(uint64_t incarnation, bool died, const std::string& reason);
  void Announce(Record& record, Instant due = {});
  // It may put the news off until a later tick.
  void Answer(Record& record);
  void AnswerWithoutNews(Record& record);
  void Confirm(Confirmation& confirmation, uint64_t incarnation);
  void Conclude(Confirmation& confirmation);
  std::vector<std::string> Silent(const Confirmation& confirmation) const;
  void TickConfirmations(Instant now);

  const Nanos interval_;
  const Nanos timeout_;
  Observer* observer_ = nullptr;

  absl::node_hash_map<uint64_t, Record> records_;  // By incarnation.
  std::map<WorkerName, uint64_t> by_name_;
  std::list<Claim> claims_;
  std::list<std::shared_ptr<Confirmation>> confirmations_;
  std::optional<Instant> last_tick_;
  uint64_t lost_ = 0;
  uint64_t missed_heartbeats_ = 0;
  // A thousand that join at once must learn of a million members, which takes seconds. Told all at
  // once, their heartbeats would time out in the queue, and they be told again without end. While
  // calls are waiting, a tick tells a tenth of this.
  static constexpr int kMembersInOneTick = 10'000;
  int members_to_tell_ = kMembersInOneTick;
  // When the latest answer left to which a worker has promptly replied. A master that is never idle
  // has caught up this far.
  Instant echoed_;
};

}  // namespace tensorferry
