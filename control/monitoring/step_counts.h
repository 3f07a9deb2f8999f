// How many steps a session has run, and how long they took. Steps make no RPC, so callers count
// their own and report them with their heartbeats.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>

#include "base/clock.h"
#include "proto/control.pb.h"

namespace tensorferry {

using StepReports = google::protobuf::RepeatedPtrField<v1::StepReport>;

struct StepCounts {
  static constexpr size_t kMaxLatencies = 1000;
  void AddLatency(int64_t nanoseconds) {
    latencies_ns.push_back(nanoseconds);
    if (latencies_ns.size() > kMaxLatencies) latencies_ns.pop_front();
  }

  uint64_t steps = 0;
  uint64_t failed = 0;
  std::deque<int64_t> latencies_ns;  // Of the latest steps, oldest first.
};

// A worker's side. HeartbeatClient owns it, and guards it with its mutex.
class StepReporter {
 public:
  void Count(uint64_t member_id, Nanos latency, bool failed);
  void AddUnconfirmed(StepReports& reports) const;
  // Memberships that are over are forgotten once the master has all of their steps.
  void Confirm(const StepReports& reports, const std::function<bool(uint64_t)>& is_member);

 private:
  struct Entry : StepCounts {
    uint64_t confirmed = 0;
  };

  std::map<uint64_t, Entry> entries_;
};

// The master's side, which a SessionRecord owns. A report that comes twice counts once.
class StepAggregator {
 public:
  void Add(const v1::StepReport& report);
  void Forget(uint64_t member_id) { reported_.erase(member_id); }
  const StepCounts& counts() const { return counts_; }

 private:
  struct Reported {
    uint64_t steps = 0;
    uint64_t failed = 0;
  };

  StepCounts counts_;
  std::map<uint64_t, Reported> reported_;
};

}  // namespace tensorferry
