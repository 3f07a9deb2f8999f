#include "base/recent_map.h"

#include <gtest/gtest.h>

namespace tensorferry {
namespace {

TEST(RecentMap, ForgetsWhatWasUsedLongestAgo) {
  RecentMap<int> map(2);
  EXPECT_EQ(map.Set("a", 1), std::nullopt);
  EXPECT_EQ(map.Set("b", 2), std::nullopt);
  EXPECT_EQ(map.Set("a", 3), std::nullopt);
  EXPECT_EQ(map.Set("c", 4), 2);
  EXPECT_EQ(map.Find("b"), nullptr);
  EXPECT_EQ(*map.Find("a"), 3);
  EXPECT_EQ(map.Set("d", 5), 4);
}

}  // namespace
}  // namespace tensorferry
