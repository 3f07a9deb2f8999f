#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "tensor/box.h"

namespace tensorferry {

// How far a fetch has come in each of its targets, for the replica that serves them. It counts
// elements in the parts that the fetch cuts its pieces from, so their number and order are free.
class FillState {
 public:
  enum Stage {
    kPatchKnown,  // The fetch has its patch, or knows that it gets none.
    kFilled,
    kStageCount,
  };

  // Targets are numbered in the order of these calls.
  void AddTarget(const std::vector<Box>& parts) {
    std::vector<Part>& added = targets_.emplace_back();
    for (const Box& box : parts) added.push_back({box, {box.volume(), box.volume()}});
  }

  // Each element is noted at most once for a stage.
  void Note(Stage stage, uint32_t target, const Box& box) {
    for (Part& part : targets_[target]) part.missing[stage] -= part.box.CommonVolume(box);
  }

  bool HasReached(Stage stage, uint32_t target, const Box& box) const {
    return std::ranges::none_of(targets_[target], [&](const Part& part) {
      return part.missing[stage] > 0 && part.missing[kFilled] > 0 && part.box.Overlaps(box);
    });
  }

 private:
  struct Part {
    Box box;
    std::array<uint64_t, kStageCount> missing;
  };

  std::vector<std::vector<Part>> targets_;
};

}  // namespace tensorferry
