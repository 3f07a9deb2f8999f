#include <chrono>
#include <set>

#include <gtest/gtest.h>

#include "base/clock.h"

namespace tensorferry {
namespace {

TEST(Backoff, PausesDoubleUpToHalfASecond) {
  Backoff backoff;
  for (const int longest_ms : {20, 40, 80, 160, 320, 500, 500, 500}) {
    const Nanos longest = std::chrono::milliseconds(longest_ms);
    const Nanos pause = backoff.Next();
    EXPECT_GE(pause, longest / 2);
    EXPECT_LT(pause, longest);
  }
}

TEST(Backoff, CallersThatFailTogetherRetryApart) {
  std::set<Nanos> first_pauses;
  for (int caller = 0; caller < 100; ++caller) first_pauses.insert(Backoff().Next());
  EXPECT_GT(first_pauses.size(), 50U);
}

}  // namespace
}  // namespace tensorferry
