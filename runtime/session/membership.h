#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "base/device_name.h"
#include "proto/control.pb.h"

namespace tensorferry {

// One member's copy of a session's member list. Its WorkerSession owns it.
class Membership {
 public:
  struct Event {
    enum Kind {
      kJoined,
      kLeft,
      kDied,
      // Gone, and the master no longer knows how. After kReplaced, a successor joins.
      kVanished,
      kReplaced,
    };

    Kind kind;
    WorkerName name;
    std::string reason = {};
    const v1::Member* member = nullptr;  // For kJoined. Points into the update.
  };

  // 0 until the other members are known.
  uint64_t version() const { return version_; }
  // Returns what changed. `update` may repeat earlier updates.
  std::vector<Event> Apply(const v1::SessionUpdate& update);

  // The sorted members of one job, or of all if `job` is empty.
  std::vector<std::string> Names(std::string_view job) const;
  // Says which of the `wanted` workers have not joined; empty if all have. A worker that joined and
  // left while this member was here counts as joined, even if one update told of both.
  std::string DescribeShortfall(const std::map<std::string, int>& wanted) const;

  // Empty if it is no member's.
  std::string NameOf(uint64_t member_id) const;

 private:
  static constexpr uint64_t kLeft = 0;

  uint64_t version_ = 0;
  std::map<WorkerName, uint64_t> ids_;  // Or kLeft.
  std::deque<WorkerName> left_;         // The latest to leave, oldest first.
};

}  // namespace tensorferry
