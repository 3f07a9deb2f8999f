#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "base/clock.h"
#include "base/device_name.h"
#include "control/monitoring/step_counts.h"
#include "control/sessions/placed_graph.h"
#include "proto/journal.pb.h"

namespace tensorferry {

// One change to a session, which is first stored and then applied.
struct SessionChange {
  struct Departure {
    uint64_t member_id;
    bool died;
    std::string reason;
  };

  uint64_t session_id = 0;
  uint64_t version = 0;
  std::optional<v1::StoredSession> created = {};
  std::vector<v1::StoredMember> members = {};  // New members, and existing ones that now join.
  std::optional<Departure> departure = {};
  std::optional<std::string> ended = {};  // Why.
  std::vector<v1::PlacedNode> nodes = {};
};

// One session as the master has it. SessionTable owns it.
//
// If every member knew every other, creating a session would cost the square of its size. So a
// member that a client added gets the member list only once it needs it. It is then a "follower",
// and is sent each change.
class SessionRecord {
 public:
  struct Member {
    uint64_t id() const { return stored.member().id(); }
    uint64_t incarnation() const { return stored.member().worker().incarnation(); }
    const std::string& name() const { return stored.member().name(); }
    uint64_t joined_version() const { return stored.member().joined_version(); }
    // An empty `job` stands for all.
    bool IsOf(const std::string& job) const { return job.empty() || job == parsed_name.job; }

    v1::StoredMember stored;
    WorkerName parsed_name;
    bool sent_whole = false;     // This master has sent it the whole member list.
    uint64_t known_version = 0;  // The version that it has confirmed since then.
  };

  SessionRecord(v1::StoredSession definition, Instant now)
      : last_held(now), definition_(std::move(definition)) {}

  uint64_t id() const { return definition_.id(); }
  const std::string& name() const { return definition_.name(); }
  const v1::SessionConfig& config() const { return definition_.config(); }
  uint64_t version() const { return version_; }

  const std::map<uint64_t, Member>& members() const { return members_; }  // By member id.
  const Member* FindByIncarnation(uint64_t incarnation) const;
  const Member* FindByName(const std::string& name) const;
  // Counts the members of one job, or all if `job` is empty.
  size_t CountMembers(const std::string& job) const;
  const std::set<uint64_t>& followers() const { return followers_; }
  // Whether any member has joined by itself. The lease runs only while none has.
  bool held() const { return holders_ > 0; }
  // Whether the change that led to that version was a member's death. False once it is forgotten.
  bool WasDeath(uint64_t version) const;

  const PlacedGraph& graph() const { return *graph_; }

  // Applies all but the nodes, so that a change can be tried on a copy, which shares the graph.
  void Apply(const SessionChange& change);
  void AddNodes(const SessionChange& change);
  // From now on, a member that knows only an earlier version is sent the whole list.
  void ForgetHistory() { history_from_ = version_; }
  // Records what a member says that it knows. Returns whether it needs an update.
  bool Acknowledge(const v1::Standing& standing);

  v1::SessionUpdate ComposeFor(uint64_t member_id);
  v1::Session Describe() const;

  Instant last_held;
  StepAggregator steps;

 private:
  void Put(const v1::StoredMember& stored);
  void Remove(const SessionChange::Departure& departure);

  v1::StoredSession definition_;
  uint64_t version_ = 0;
  std::shared_ptr<PlacedGraph> graph_ = std::make_shared<PlacedGraph>();

  std::map<uint64_t, Member> members_;
  absl::flat_hash_map<uint64_t, uint64_t> by_incarnation_;
  absl::flat_hash_map<std::string, uint64_t> by_name_;
  std::set<std::pair<uint64_t, uint64_t>> by_joined_version_;
  absl::flat_hash_map<std::string, size_t> job_sizes_;
  std::set<uint64_t> followers_;
  size_t holders_ = 0;

  std::deque<v1::Departure> departures_;  // All since history_from_.
  uint64_t history_from_ = 1;
};

}  // namespace tensorferry
