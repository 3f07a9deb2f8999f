// Which version a fetch gets, and from whom.

#include <filesystem>
#include <list>

#include "base/system.h"
#include "tests/cluster/local_cluster.h"

namespace tensorferry {
namespace {

constexpr absl::Duration kAMoment = absl::Milliseconds(50);

class Versions : public LocalCluster {
 protected:
  Session& Join(const std::string& name) {
    workers_.push_back(StartWorker(name));
    return sessions_.emplace_back(Must(workers_.back().Join("s")));
  }

  // One of the two elements of "w".
  Publication PublishHalf(Session& session, int64_t half, int64_t version, int32_t value) {
    const Shard shard({&values_.emplace_back(value), {1}}, {half}, {2});
    return Must(session.Publish("policy", {{"w", shard}}, {.version = version, .publishers = 2}));
  }
  Publication PublishWhole(Session& session, int64_t version) {
    return Must(session.Publish("policy", {{"w", TensorView(whole_.data(), {2})}},
                                {.version = version, .copy = false}));
  }

  static absl::StatusOr<std::array<int32_t, 2>> Get(Session& session, const FetchOptions& options) {
    std::array<int32_t, 2> out{};
    FERRY_RETURN_IF_ERROR(
        session.Fetch("policy", {{"w", TensorView(out.data(), {2})}}, options).Wait().status());
    return out;
  }

  std::list<int32_t> values_;
  std::array<int32_t, 2> whole_ = {5, 6};
  std::list<Worker> workers_;
  std::list<Session> sessions_;
  Session& a_ = Join("trainer/0");
  Session& b_ = Join("trainer/1");
  Session& reader_ = Join("rollout/0");
};

TEST_F(Versions, VersionIsVisibleOnlyWithAllItsShards) {
  EXPECT_THAT(reader_.WaitVersion("policy", {}, {kAMoment}),
              Fails(kDeadlineExceeded, "nothing has been published"));
  const Future<Fetched> early = reader_.Fetch("policy", {.version = 7});
  const Publication first = PublishHalf(a_, 0, 7, 70);
  EXPECT_THAT(Get(reader_, {.timeout = kAMoment}),
              Fails(kDeadlineExceeded, "1 of its 2 publishers", "task:0"));
  EXPECT_FALSE(early.done());
  const Publication second = PublishHalf(b_, 1, 7, 71);
  EXPECT_EQ(Must(early.Wait()).tensors.at(0).second.data<int32_t>()[1], 71);
  EXPECT_EQ(Must(reader_.WaitVersion("policy", 6)), 7);
  EXPECT_THAT(reader_.WaitVersion("policy", 7, {kAMoment}), Fails(kDeadlineExceeded, "version 7"));
  EXPECT_OK(first.WaitFetched(1));
  EXPECT_OK(Get(reader_, {}));
  EXPECT_THAT(second.WaitFetched(2, {kAMoment}),
              Fails(kDeadlineExceeded, "1 of 2 readers", "rollout"));
}

TEST_F(Versions, RetiredAndSkippedVersionsFailAtOnce) {
  const Publication first = PublishHalf(a_, 0, 7, 70);
  const Publication second = PublishHalf(b_, 1, 7, 71);
  first.Retire();
  EXPECT_THAT(Get(reader_, {.version = 7}), Fails(kAborted, "version 7", "task:0 retired it"));
  EXPECT_THAT(Get(reader_, {.version = 6}), Fails(kNotFound, "version 7 has been published"));
  EXPECT_THAT(first.WaitFetched(1), Fails(kFailedPrecondition, "retired"));
  EXPECT_EQ(first.Retire(), 0);
}

TEST_F(Versions, NumberUsedAgainNeverMixesOldAndNewShards) {
  const Publication old_second = PublishHalf(b_, 1, 7, 1);
  PublishHalf(a_, 0, 7, 1).Retire();
  const Publication new_first = PublishHalf(a_, 0, 7, 2);
  EXPECT_THAT(Get(reader_, {.version = 7, .timeout = kAMoment}), Fails(kDeadlineExceeded));
  old_second.Retire();
  const Publication new_second = PublishHalf(b_, 1, 7, 2);
  EXPECT_THAT(Must(Get(reader_, {.version = 7})), testing::ElementsAre(2, 2));
}

TEST_F(Versions, RestartedTrainerDoesNotCompleteTheVersionOfItsPredecessor) {
  const Shard half({whole_.data(), {1}}, {0}, {3});
  const Publication survivor = Must(a_.Publish("policy", {{"w", half}}, {.publishers = 3}));
  const Publication lost = Must(b_.Publish("policy", {{"w", half}}, {.publishers = 3}));
  b_.Leave();
  const Publication again =
      Must(Join("trainer/2").Publish("policy", {{"w", half}}, {.publishers = 3}));
  EXPECT_THAT(reader_.WaitVersion("policy", {}, {kAMoment}),
              Fails(kDeadlineExceeded, "1 of its 3", "task:2", "publish it again"));
  const Publication second_try = Must(a_.Publish("policy", {{"w", half}}, {.publishers = 3}));
  EXPECT_TRUE(survivor.retired());
  EXPECT_GT(second_try.run(), survivor.run());
  EXPECT_THAT(reader_.WaitVersion("policy", {}, {kAMoment}),
              Fails(kDeadlineExceeded, "2 of its 3"));
}

TEST_F(Versions, NumberThatWasNeverCompleteCannotBeUsedAgain) {
  PublishHalf(a_, 0, 7, 1).Retire();
  const Shard half({whole_.data(), {1}}, {0}, {2});
  EXPECT_THAT(a_.Publish("policy", {{"w", half}}, {.version = 7, .publishers = 2}),
              Fails(kInvalidArgument, "new version number"));
}

TEST_F(Versions, FetchSparesTensorsThatArePublishedAsAnotherVersion) {
  const Publication own = PublishWhole(a_, 1);
  std::array<int32_t, 2> newer = {7, 8};
  const Publication other =
      Must(b_.Publish("policy", {{"w", TensorView(newer.data(), {2})}}, {.version = 2}));
  const ShardGroup out = {{"w", TensorView(whole_.data(), {2})}};
  EXPECT_THAT(a_.Fetch("policy", out, {}).Wait(),
              Fails(kFailedPrecondition, "version 1; retire it"));
  EXPECT_THAT(whole_, testing::ElementsAre(5, 6));
  EXPECT_OK(a_.Fetch("policy", out, {.version = 1}).Wait());
}

TEST_F(Versions, PublishersAreToldOfTheirMistakes) {
  const Publication first = PublishHalf(a_, 0, 7, 70);
  const ShardGroup whole = {{"w", TensorView(whole_.data(), {2})}};
  EXPECT_THAT(a_.Publish("policy", whole, {.version = 7, .publishers = 2}),
              Fails(kAlreadyExists, "retire it first"));
  EXPECT_THAT(b_.Publish("policy", whole, {.version = 7, .publishers = 3}),
              Fails(kInvalidArgument, "publishers=2, not 3"));
  EXPECT_THAT(b_.Publish("policy", whole, {.publishers = 0}),
              Fails(kInvalidArgument, "publishers"));
  EXPECT_THAT(b_.Publish("policy", {{"w", Shard(whole[0].second.tensor, {1}, {2})}}),
              Fails(kInvalidArgument, "\"w\"", "does not lie within"));
  const Publication second = PublishHalf(b_, 1, 7, 71);
  EXPECT_THAT(Must(Get(reader_, {})), testing::ElementsAre(70, 71));
}

TEST_F(Versions, EveryProblemIsReportedTogetherBeforeAByteMoves) {
  const TensorView two(whole_.data(), {2});
  const Publication published = Must(a_.Publish(
      "policy", {{"fine", two}, {"gap", Shard(two, {0}, {5})}, {"shape", two}, {"dtype", two}}));
  std::array<int32_t, 16> out{};
  EXPECT_THAT(reader_
                  .Fetch("policy",
                         {{"fine", TensorView(out.data(), {2})},
                          {"absent", TensorView(&out[2], {2})},
                          {"gap", TensorView(&out[4], {5})},
                          {"shape", TensorView(&out[9], {3})},
                          {"dtype", TensorView(&out[12], DType::kFloat32, {2})}},
                         {})
                  .Wait(),
              Fails(kInvalidArgument, "not published: \"absent\"", "\"gap\"[2:5]",
                    "\"shape\" is int32[2] but wanted as int32[3]", "wanted as float32[2]"));
  EXPECT_THAT(out, testing::Each(0));
  EXPECT_EQ(published.bytes_sent(), 0);
}

TEST_F(Versions, LateJoinerCatchesUpFromAReaderThatServes) {
  const Publication trainer = PublishWhole(a_, 1);
  const Fetched served = Must(reader_.Fetch("policy", {.serve = true}).Wait());
  trainer.Retire();
  whole_ = {0, 0};
  Session& late = Join("rollout/1");
  EXPECT_THAT(Must(Get(late, {.version = 1})), testing::ElementsAre(5, 6));
  EXPECT_EQ(Must(late.Fetch("policy", {}).Wait()).tensors.size(), 1);
  served.publication->Retire();
  EXPECT_THAT(Get(late, {.version = 1}), Fails(kAborted, "gone"));
}

TEST_F(Versions, ReplicaWithSomeTensorsDoesNotPassForTheWholeVersion) {
  const TensorView two(whole_.data(), {2});
  const Publication trainer =
      Must(a_.Publish("policy", {{"w", two}, {"bias", TensorView(whole_.data(), {1})}}));
  std::array<int32_t, 2> out{};
  const Fetched served =
      Must(reader_.Fetch("policy", {{"w", TensorView(out.data(), {2})}}, {.serve = true}).Wait());
  trainer.Retire();
  EXPECT_THAT(b_.Fetch("policy", {}).Wait(), Fails(kAborted, "not all of it", "retired"));
  EXPECT_OK(Get(b_, {}));
}

TEST_F(Versions, FetchRetiresTheReplicaThatItOverwrites) {
  std::array<int32_t, 2> memory{};
  const ShardGroup out = {{"w", TensorView(memory.data(), {2})}};
  std::optional<Publication> trainer = PublishWhole(a_, 1);
  const Fetched first = Must(reader_.Fetch("policy", out, {.serve = true}).Wait());
  trainer.reset();
  whole_ = {7, 8};
  trainer = PublishWhole(a_, 2);
  ShardGroup wrong = out;
  wrong[0].first = "absent";
  EXPECT_THAT(reader_.Fetch("policy", wrong, {}).Wait(), Fails(kNotFound));
  EXPECT_FALSE(first.publication->retired());
  EXPECT_EQ(Must(reader_.Fetch("policy", out, {}).Wait()).version, 2);
  EXPECT_THAT(Get(b_, {.version = 1}), Fails(kAborted));
}

TEST_F(Versions, EightReadersThatServeTakeOneCopyFromTheTrainer) {
  const Data weights = Pattern(20 << 20, 1);
  std::vector<Future<Fetched>> fetches;
  fetches.reserve(8);
  for (int task = 1; task <= 8; ++task) {
    fetches.push_back(Join(absl::StrCat("rollout/", task)).Fetch("policy", {.serve = true}));
  }
  const Publication trainer = Must(a_.Publish("policy", {{"w", View(weights)}}));
  for (const Future<Fetched>& fetch : fetches) {
    EXPECT_TRUE(BytesOf(Must(fetch.Wait()).tensors.at(0).second) == weights);
  }
  EXPECT_OK(trainer.WaitFetched(8));
  trainer.Retire();
  EXPECT_EQ(trainer.bytes_sent(), weights.size());
}

TEST_F(Versions, WaitingEndsWithCancellingLeavingAndStopping) {
  const Future<Fetched> cancelled = a_.Fetch("policy", {.serve = true});
  const Future<Fetched> left = a_.Fetch("policy", {});
  const Future<Fetched> stopped = b_.Fetch("policy", {});
  cancelled.Cancel();
  EXPECT_THAT(cancelled.Wait(), Fails(kCancelled));
  a_.Leave();
  EXPECT_THAT(left.Wait(), Fails(kCancelled, "left the session"));
  std::next(workers_.begin())->Stop();
  EXPECT_THAT(stopped.Wait(), Fails(kCancelled, "stopped"));
  EXPECT_THAT(b_.Fetch("policy", {.serve = true}).Wait(), Fails(kCancelled, "stopped"));
}

TEST_F(LocalCluster, PublicationsAndTheirReadersOutliveTheMaster) {
  const std::string folder = absl::StrCat(testing::TempDir(), "versions-", RandomId());
  RestartMaster({.state_dir = folder});
  Worker trainer = StartWorker("trainer/0");
  Worker rollout = StartWorker("rollout/0");
  Session a = Must(trainer.Join("s"));
  Session b = Must(rollout.Join("s"));
  const Data weights = Pattern(100, 1);
  const Publication published = Must(a.Publish("policy", {{"w", View(weights)}}, {.version = 3}));
  ASSERT_OK(b.Fetch("policy", {}).Wait());
  RestartMaster({.state_dir = folder});
  EXPECT_OK(published.WaitFetched(1));
  const Fetched fetched = Must(b.Fetch("policy", {}).Wait());
  EXPECT_EQ(fetched.version, 3);
  EXPECT_EQ(BytesOf(fetched.tensors.at(0).second), weights);
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace tensorferry
