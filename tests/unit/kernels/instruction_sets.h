#pragma once

#include <hwy/targets.h>

#include <cstdint>
#include <vector>

#include <gtest/gtest.h>

namespace tensorferry {

// Runs a test with the kernels limited to each instruction set that this processor has. For one
// that a kernel is not compiled for, it takes the next best.
class OnEachInstructionSet : public testing::TestWithParam<int64_t> {
 public:
  static auto All() {
    std::vector<int64_t> sets;
    for (int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
      sets.push_back(left & -left);
    }
    return testing::ValuesIn(sets);
  }

 protected:
  OnEachInstructionSet() {
    hwy::SetSupportedTargetsForTest(hwy::SupportedTargets() & -GetParam());  // Worse is higher.
  }
  ~OnEachInstructionSet() override { hwy::SetSupportedTargetsForTest(0); }
};

#define FERRY_ON_EACH_INSTRUCTION_SET(Suite)                     \
  using Suite = OnEachInstructionSet;                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, OnEachInstructionSet::All(), \
                           [](const auto& set) { return hwy::TargetName(set.param); })

}  // namespace tensorferry
