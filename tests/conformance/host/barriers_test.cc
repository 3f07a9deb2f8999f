// Barriers with a count, whose members join late, freeze or die.

#include <future>

#include "tests/conformance/harness.h"

namespace tensorferry {
namespace {

bool WaitsAtABarrier(const std::string& master, size_t members) {
  Client client = Must(Client::Connect({.master = master}));
  return Eventually([&] { return Must(client.Describe()).waits.size() == members; });
}

TEST_P(Conformance, BarrierWithACountWaitsForAMemberThatHasYetToJoin) {
  PeerProcess& late = AddPeer(kB, [&] { EXPECT_OK(session().Barrier("b", {.count = 2})); });
  Start(/*launch_peers=*/false);
  auto waiting = std::async([&] { return session().Barrier("b", {.count = 2}); });
  ASSERT_TRUE(WaitsAtABarrier(master().address(), 1));
  late.Launch(master().address());
  EXPECT_OK(waiting.get());
}

TEST_P(Conformance, BarrierWithACountFailsWhenAMemberThatItNeedsIsKilledOrFrozen) {
  if (!GetParam().is_default || !GetParam().eager || GetParam().encrypted ||
      GetParam().transport == Transport::kShm) {
    GTEST_SKIP() << "barriers do not use the data plane";
  }
  ShortenHeartbeats();
  PeerProcess& absent = AddPeer(kB, [] {});
  Start(/*launch_peers=*/false);
  for (const bool killed : {true, false}) {
    absent.Launch(master().address());
    auto waiting = std::async([&] { return session().Barrier("b", {.count = 3}); });
    ASSERT_TRUE(WaitsAtABarrier(master().address(), 1));
    killed ? absent.Kill() : absent.Freeze();
    EXPECT_THAT(waiting.get(), Fails(kUnavailable, kB, "died"));
  }
  absent.Kill();
}

}  // namespace
}  // namespace tensorferry
