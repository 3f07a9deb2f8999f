#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/clock.h"

namespace tensorferry {

// Which workers have failed to deliver to one consumer, and when each may try again. Its Job owns
// it, and does not store it. Workers are named by incarnation, and times are the job's age.
struct Reachability {
  struct Outage {
    Nanos since;
    Nanos next_try = {};
  };

  // The pause before the next try is as long as the outage has lasted, within these bounds.
  static constexpr Nanos kMinPause = std::chrono::milliseconds(250);
  static constexpr Nanos kMaxPause = std::chrono::seconds(30);

  void OnFailed(uint64_t worker, Nanos now) {
    if (!lost_since) lost_since = now;
    Outage& outage = outages.try_emplace(worker, Outage{now}).first->second;
    outage.next_try = now + std::clamp(now - outage.since, kMinPause, kMaxPause);
  }
  bool MayTry(uint64_t worker, Nanos now) const {
    const auto outage = outages.find(worker);
    return outage == outages.end() || now >= outage->second.next_try;
  }

  std::map<uint64_t, Outage> outages;
  std::optional<Nanos> lost_since;  // Unset once something has arrived again.
  std::string error;                // The latest failure's.
  bool given_up = false;            // No worker can reach the consumer, so it must leave.
};

}  // namespace tensorferry
