// The structures of published versions, whose sources freeze or die.

#include "tests/conformance/harness.h"

namespace tensorferry {
namespace {

TEST_P(Conformance, StructuresOfKilledPublishersComeFromAReaderThatServes) {
  // Together they are more than one answer holds.
  const std::vector<std::string> structures = {std::string(9 << 20, 'b'), std::string(8 << 20, 0)};
  Data weights = Pattern(64, 1);
  const auto publish = [&](const std::string& structure) {
    AwaitTest();
    const Publication published = Must(session().Publish(
        "policy", {{"w", View(weights)}}, {.publishers = 2, .structure = structure}));
    SignalTest();
    AwaitTest();
  };
  PeerProcess& first = AddPeer(kB, [&] { publish(structures[0]); });
  PeerProcess& second = AddPeer(kC, [&] { publish(structures[1]); });
  PeerProcess& relay = AddPeer("relay/0", [&] {
    const Fetched served = Must(session().Fetch("policy", {.serve = true}).Wait());
    EXPECT_TRUE(served.structures == structures);
    SignalTest();
    AwaitTest();
  });
  Start();
  for (PeerProcess* publisher : {&first, &second}) {
    publisher->Signal();
    publisher->Await();
  }
  relay.Await();
  second.Kill();
  EXPECT_TRUE(Must(session().Fetch("policy", {}).Wait()).structures == structures);
  first.Kill();
  EXPECT_TRUE(Must(session().Inspect("policy")).structures == structures);
  relay.Signal();
}

TEST_P(Conformance, StructureOfEachVersionComesPastAFrozenPublisher) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  Data weights = Pattern(64, 1);
  PeerProcess& frozen = AddPeer(kB, [&] {
    const Publication first = Must(session().Publish(
        "policy", {{"b", View(weights)}}, {.version = 1, .publishers = 2, .structure = "step 1"}));
    const Publication second = Must(session().Publish(
        "policy", {{"b", View(weights)}}, {.version = 2, .publishers = 2, .structure = "step 2"}));
    SignalTest();
    AwaitTest();
  });
  PeerProcess& other = AddPeer(kC, [&] {
    const Publication first = Must(session().Publish(
        "policy", {{"c", View(weights)}}, {.version = 1, .publishers = 2, .structure = "step 1"}));
    const Publication second = Must(session().Publish(
        "policy", {{"c", View(weights)}}, {.version = 2, .publishers = 2, .structure = "step 2"}));
    SignalTest();
    AwaitTest();
  });
  Start();
  frozen.Await();
  other.Await();
  Data out(64);
  const auto fetch = [&](int64_t version) {
    return Must(session().Fetch("policy", {{"c", View(out)}}, {.version = version}).Wait());
  };
  EXPECT_THAT(fetch(1).structures, testing::ElementsAre("step 1"));
  frozen.Freeze();
  // Its manifest is known, though the structure has changed. Which source is asked first is random.
  for (const int64_t version : {2, 1, 2}) {
    EXPECT_THAT(fetch(version).structures, testing::ElementsAre("step " + std::to_string(version)));
  }
  frozen.Resume();
  frozen.Signal();
  other.Signal();
}

TEST_P(Conformance, StructureIsLimitedAndCanBeRefusedBeforeAnyByteMoves) {
  Start();
  Data weights = Pattern(64, 1);
  const ShardGroup shards = {{"w", View(weights)}};
  EXPECT_THAT(session().Publish("policy", shards, {.structure = std::string((16 << 20) + 1, 'x')}),
              Fails(kInvalidArgument, "the structure", "16 MiB"));
  const Publication published =
      Must(session().Publish("policy", shards, {.structure = std::string(16 << 20, 'x')}));
  const auto refuse = [](const std::vector<std::string>& structures, const std::stop_token&) {
    return absl::NotFoundError(std::to_string(structures.at(0).size()));
  };
  EXPECT_THAT(session().Fetch("policy", {.check = refuse}).Wait(), Fails(kNotFound, "16777216"));
  EXPECT_EQ(published.bytes_sent(), 0);
  EXPECT_FALSE(published.drained());
  published.Retire();
  EXPECT_TRUE(published.drained());
}

}  // namespace
}  // namespace tensorferry
