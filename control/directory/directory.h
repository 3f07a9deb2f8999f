#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "control/directory/audience.h"
#include "control/directory/version_instances.h"
#include "control/monitoring/wait_list.h"
#include "control/sessions/session_table.h"

namespace tensorferry {

// Tracks which member offers which published version. It is not stored: workers tell a restarted
// master what they hold. MasterCore owns it. It runs under the master's mutex.
class Directory {
 public:
  explicit Directory(SessionTable& table);

  absl::StatusOr<v1::AdvertiseResponse> Advertise(const v1::AdvertiseRequest& request);
  void OnHeartbeat(const v1::HeartbeatRequest& heartbeat);
  void FindVersion(const v1::FindVersionRequest& request, const RpcContext& rpc,
                   const Reply<v1::FindVersionResponse>& reply);
  void AwaitFetched(const v1::AwaitFetchedRequest& request, const RpcContext& rpc,
                    const Reply<v1::AwaitFetchedResponse>& reply);

  void AddWaits(WaitList& waits) const;
  void ReportVersions(Instant now, v1::DescribeClusterResponse& response) const;
  void Tick(Instant now);
  void Shutdown();

 private:
  struct Topic;

  struct Quorum {
    uint64_t instance;
    uint64_t readers;
  };

  struct Waiter {
    uint64_t member_id;
    const char* what;  // Such as "wait for readers of".
    RpcContext rpc;
    // Answers the call if it can, and returns whether it did.
    std::function<bool(Topic&)> try_answer;
    std::function<std::string(const VersionInstances&)> describe_wait;
    std::function<void(const absl::Status&)> fail;
    std::optional<Quorum> quorum = {};  // If it waits for readers.
  };

  struct Topic {
    void AnswerWaiters() {
      waiters.remove_if([&](const Waiter& each) { return each.try_answer(*this); });
    }

    VersionInstances instances;
    Audience audience;
    std::list<Waiter> waiters;
    uint64_t last_used = 0;  // Orders the session's topics.
  };

  struct Holder {
    uint64_t sequence = 0;
    std::string name;
    std::vector<v1::Receipt> fetched;
    std::map<uint64_t, std::pair<std::string, v1::Placement>> offers;  // With names, by id.
  };

  struct SessionState {
    Topic& Use(const std::string& name);

    const SessionRecord* session = nullptr;
    std::map<std::string, Topic> topics;
    std::map<uint64_t, Holder> holders;   // By member id.
    std::deque<DepartedMember> departed;  // Oldest first, and each name once.
    uint64_t uses = 0;
    uint64_t trimmed_at = 0;  // As a number of uses.
  };

  SessionState& StateOf(const SessionRecord& session);
  absl::StatusOr<const Holder*> Apply(const SessionRecord& session, const v1::Holdings& holdings);
  static void Recount(SessionState& state, const v1::Offer& restored);
  void Await(const SessionRecord& session, const std::string& name, Waiter waiter);
  void OnDeparture(const SessionRecord& session, const std::string& who, const std::string& how);
  void RememberDeparture(SessionState& state, const SessionRecord::Member& gone,
                         const std::string& how) const;
  static void FailHopelessWaits(const SessionState& state, Topic& topic, Instant now);
  static void ForgetEndedNames(SessionState& state);
  static void FailWaiters(const SessionState& state, const absl::Status& status);

  SessionTable& table_;
  std::map<uint64_t, SessionState> sessions_;  // By session id.
  Instant now_;                                // As of the last tick.
  Instant next_review_;
};

}  // namespace tensorferry
