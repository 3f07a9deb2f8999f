#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "absl/status/status.h"

#include "base/limits.h"

namespace tensorferry {

// A rendezvous's record of which steps were aborted, and why. Consecutive steps with the same
// status share one entry, so aborting every step of a long job takes constant memory. It keeps the
// kEndedNamesKept entries that were added to last.
class AbortedSteps {
 public:
  // OK for a step that is not aborted.
  absl::Status Find(int64_t step) const {
    auto run = runs_.upper_bound(step);
    if (run == runs_.begin() || (--run)->second.last < step) return absl::OkStatus();
    return run->second.status;
  }

  // A step that is already aborted keeps its status.
  void Add(int64_t step, const absl::Status& status) {
    if (!Find(step).ok()) return;
    auto run = runs_.emplace(step, Run{step, status, 0}).first;
    AbsorbNext(run);
    if (run != runs_.begin()) {
      if (const auto before = std::prev(run); AbsorbNext(before)) run = before;
    }
    by_age_.erase(std::exchange(run->second.serial, ++last_serial_));
    by_age_.emplace(last_serial_, run->first);
    if (runs_.size() > kEndedNamesKept) runs_.erase(by_age_.extract(by_age_.begin()).mapped());
  }

  size_t run_count() const { return runs_.size(); }

 private:
  struct Run {
    int64_t last;
    absl::Status status;
    uint64_t serial;
  };

  bool AbsorbNext(std::map<int64_t, Run>::iterator run) {
    const auto next = std::next(run);
    if (next == runs_.end() || next->first - 1 != run->second.last ||
        next->second.status != run->second.status) {
      return false;
    }
    run->second.last = next->second.last;
    by_age_.erase(next->second.serial);
    runs_.erase(next);
    return true;
  }

  std::map<int64_t, Run> runs_;         // By first step.
  std::map<uint64_t, int64_t> by_age_;  // Each run's serial and first step.
  uint64_t last_serial_ = 0;
};

}  // namespace tensorferry
