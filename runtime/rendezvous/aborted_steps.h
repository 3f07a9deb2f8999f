#pragma once

#include <cstdint>
#include <map>

#include "absl/status/status.h"

namespace tensorferry {

// A rendezvous's record of which steps were aborted, and why. Consecutive steps with the same
// status share one entry, so aborting every step of a long job takes constant memory.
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
    const auto run = runs_.emplace(step, Run{step, status}).first;
    AbsorbNext(run);
    if (run != runs_.begin()) AbsorbNext(std::prev(run));
  }

  // Does nothing if the step shares its entry with others.
  void Forget(int64_t step) {
    const auto run = runs_.find(step);
    if (run != runs_.end() && run->second.last == step) runs_.erase(run);
  }

  size_t run_count() const { return runs_.size(); }

 private:
  struct Run {
    int64_t last;
    absl::Status status;
  };

  void AbsorbNext(std::map<int64_t, Run>::iterator run) {
    const auto next = std::next(run);
    if (next == runs_.end() || next->first - 1 != run->second.last ||
        next->second.status != run->second.status) {
      return;
    }
    run->second.last = next->second.last;
    runs_.erase(next);
  }

  std::map<int64_t, Run> runs_;  // By first step.
};

}  // namespace tensorferry
