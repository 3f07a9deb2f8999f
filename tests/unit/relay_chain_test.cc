#include "runtime/broadcast/relay_chain.h"

#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

// The receivers 2, 0, 3 and 1, in that order.
RelayChain ChainOfFour() {
  RelayChain chain(5);
  for (const size_t receiver : {2, 0, 3, 1, 0}) chain.Join(receiver);
  return chain;
}

TEST(RelayChain, EachReadsFromTheLastUnfinishedOneToJoinBeforeIt) {
  RelayChain chain = ChainOfFour();
  EXPECT_EQ(chain.SourceOf(2), std::nullopt);
  EXPECT_EQ(chain.SourceOf(0), 2);
  EXPECT_EQ(chain.DepthOf(1), 3);
  chain.Finish(1);
  chain.Join(4);
  EXPECT_THAT(chain.ReadersOf(3), testing::ElementsAre(4));
}

TEST(RelayChain, OnlyTheReaderOfAFrozenRelayMoves) {
  RelayChain chain = ChainOfFour();
  const Instant now = Now();
  chain.OnStalled(3, now);
  chain.OnStalled(1, now + kRelayStall / 20);
  EXPECT_EQ(chain.SourceOf(3), 2);
  EXPECT_EQ(chain.SourceOf(1), 3);
  chain.OnStalled(1, now + kRelayStall);  // Its source has not caught up.
  EXPECT_EQ(chain.SourceOf(1), 2);
  chain.Finish(1);
  chain.Join(4);
  EXPECT_EQ(chain.SourceOf(4), 2);
}

TEST(RelayChain, BypassSkipsFinishedRelaysAndEndsAtTheRoot) {
  RelayChain chain = ChainOfFour();
  chain.Finish(0);
  chain.Bypass(1);
  EXPECT_EQ(chain.SourceOf(1), 2);
  chain.Bypass(1);
  chain.Bypass(1);
  EXPECT_EQ(chain.SourceOf(1), std::nullopt);
}

}  // namespace
}  // namespace tensorferry
