#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/device_name.h"
#include "proto/control.pb.h"

namespace tensorferry {

// Who is in a session, as the master has told one member.
class Membership {
 public:
  struct Event {
    enum Kind {
      kJoined,
      kLeft,
      kDied,
      // It is gone, and the master no longer knows how. After kReplaced its successor joins.
      kVanished,
      kReplaced,
    };

    Kind kind;
    WorkerName name;
    std::string reason = {};
    const v1::Member* member = nullptr;  // Who joined: a part of the update.
  };

  // 0 until the other members are known.
  uint64_t version() const { return version_; }
  // What is new in `update`, which may repeat earlier ones.
  std::vector<Event> Apply(const v1::SessionUpdate& update);

  // In order, of one job or of all.
  std::vector<std::string> Names(std::string_view job) const;
  // What `wanted` still lacks; empty if nothing. A worker that came and left while this member was
  // here has joined, even if both pieces of news came at once.
  std::string DescribeShortfall(const std::map<std::string, int>& wanted) const;

 private:
  static constexpr uint64_t kLeft = 0;

  uint64_t version_ = 0;
  std::map<WorkerName, uint64_t> ids_;  // Or kLeft.
};

}  // namespace tensorferry
