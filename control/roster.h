#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/device_name.h"
#include "control/reply.h"
#include "proto/control.pb.h"

namespace tensorferry {

// The master's list of live workers, and its line to them.
//
// The master never dials. A worker always has a heartbeat waiting here, which is answered as soon
// as there is news for it; its next heartbeat confirms that it acted on that news. A lost answer is
// thus sent again, and one frozen worker delays no other.
//
// Not thread-safe. It has no clock of its own.
class Roster {
 public:
  // A membership's session, or why it is over.
  using MemberState = std::variant<std::shared_ptr<const v1::Session>, std::string>;
  using OnRemoved = std::function<void(const v1::Worker&, bool died, const std::string& reason)>;
  using OnConfirmed = std::function<void(const std::vector<std::string>& silent)>;

  Roster(Nanos interval, int misses, OnRemoved on_removed)
      : interval_(interval), timeout_(interval * misses), on_removed_(std::move(on_removed)) {}

  void Register(const v1::RegisterRequest& request, CallTimes times,
                Reply<v1::RegisterResponse> reply);
  void Unregister(uint64_t incarnation);
  void Heartbeat(const v1::HeartbeatRequest& request, Instant now,
                 Reply<v1::HeartbeatResponse> reply);

  // NOT_FOUND tells a worker to register again.
  absl::StatusOr<const v1::Worker*> Find(uint64_t incarnation) const;
  // In order of name.
  std::vector<const v1::Worker*> List() const;

  void Tell(uint64_t incarnation, uint64_t member_id, MemberState state);
  // Gives the worker empty news, so that it has something to confirm.
  void Poke(uint64_t incarnation);
  // Calls `done` once these workers have confirmed their news so far, or at the deadline, with the
  // names of those that did not. `purpose` is for the log.
  void AwaitConfirmation(const std::vector<uint64_t>& incarnations, std::string purpose,
                         CallTimes times, OnConfirmed done);

  // Call it many times in each interval.
  void Tick(Instant now);
  // Answers everything that waits.
  void Shutdown();

 private:
  struct Confirmation {
    std::map<uint64_t, std::string> pending;  // Names by incarnation.
    std::vector<std::string> died;
    std::string purpose;
    Instant deadline;
    Instant next_log;
    OnConfirmed done;  // Null once called.
  };

  struct Record {
    v1::Worker worker;
    WorkerName name;
    Instant heard;
    Reply<v1::HeartbeatResponse> waiting_heartbeat;
    uint64_t news = 0;
    uint64_t seen_news = 0;
    std::map<uint64_t, std::pair<uint64_t, MemberState>> unconfirmed;      // News by member id.
    std::multimap<uint64_t, std::shared_ptr<Confirmation>> confirmations;  // By the news awaited.
  };

  // A registration under a name that is in use.
  struct Claim {
    v1::Worker worker;
    WorkerName name;
    Instant deadline;
    Reply<v1::RegisterResponse> reply;
  };

  // Whether the claim was answered.
  bool Settle(const Claim& claim, Instant now);
  void Remove(uint64_t incarnation, bool died, const std::string& reason);
  static void Answer(Record& record);
  static void Confirm(Confirmation& confirmation, uint64_t incarnation);
  static void Conclude(Confirmation& confirmation);
  static std::vector<std::string> Silent(const Confirmation& confirmation);

  const Nanos interval_;
  const Nanos timeout_;
  const OnRemoved on_removed_;

  std::map<uint64_t, Record> records_;  // By incarnation.
  std::map<WorkerName, uint64_t> by_name_;
  std::list<Claim> claims_;
  std::list<std::shared_ptr<Confirmation>> confirmations_;
  std::optional<Instant> last_tick_;
};

// "a, b, c", shortened if there are many.
std::string ListNames(const std::vector<std::string>& names);

}  // namespace tensorferry
