// A slow receiver holds back its sender, and nothing else.

#include "tests/conformance/harness.h"

namespace tensorferry {
namespace {

constexpr size_t kBudget = 64 << 10;
constexpr size_t kSize = 1000;
constexpr int kFlood = 500;

class Flood {
 public:
  explicit Flood(TestSession& session) {
    for (int i = 0; i < kFlood; ++i) {
      sends_.push_back(
          session.Send("flood", View(data_.emplace_back(Pattern(kSize, i))), {.to = kA}));
    }
  }

  size_t CountDone() const {
    return std::count_if(sends_.begin(), sends_.end(), std::mem_fn(&Future<void>::done));
  }
  void ExpectAllOk() const {
    for (const Future<void>& send : sends_) ASSERT_OK(send.Wait());
  }

 private:
  std::list<Data> data_;
  std::list<Future<void>> sends_;
};

TEST_P(Conformance, FullBudgetStopsTheSenderButNoPostedReceive) {
  worker_options_.receive_budget = kBudget;
  PeerProcess& sender = AddPeer(kB, [&] {
    const Flood flood(session());
    ASSERT_OK(SendPattern("posted before", 9, 1, {.to = kA}));
    for (int i = 0; i < 3; ++i) ASSERT_OK(SendPattern("posted after", i * kLarge, i, {.to = kA}));
    ASSERT_OK(SendPattern("from anyone", 9, 3, {.to = kA}));
    ASSERT_OK(session().End("ended", {.to = kA}).Wait());
    Session other = Must(worker().Join("other"));
    ASSERT_OK(other.Send("flood", TensorGroup(), {.to = kA}).Wait());

    EXPECT_LE(flood.CountDone(), kBudget / kSize);
    const Future<void> end = session().End("flood", {.to = kA});
    Sync(kA);
    flood.ExpectAllOk();
    ASSERT_OK(end.Wait());
  });
  Start(/*launch_peers=*/false);
  const Future<Message> before = session().Recv("posted before", {.source = kB});
  sender.Launch(master().address());
  EXPECT_OK(before.Wait());
  for (int i = 0; i < 3; ++i) ExpectPattern("posted after", i * kLarge, i, {.source = kB});
  ExpectPattern("from anyone", 9, 3, {.source = kAny});
  EXPECT_TRUE(IsEndOfStream(session().Recv("ended", {.source = kB}).Wait().status()));
  Session other = Must(worker().Join("other"));
  EXPECT_OK(other.Recv("flood", {.source = kB}).Wait());

  Sync(kB);
  for (int i = 0; i < kFlood; ++i) ExpectPattern("flood", kSize, i, {.source = kB});
  EXPECT_TRUE(IsEndOfStream(session().Recv("flood", {.source = kB}).Wait().status()));
}

TEST_P(Conformance, ManyStreamsEndAfterTheirMessagesWhileTheSenderLacksCredit) {
  constexpr int kStreams = 200;
  worker_options_.receive_budget = kBudget;
  PeerProcess& sender = AddPeer(kB, [&] {
    AwaitTest();
    std::list<Data> data;
    std::list<Future<void>> sends;
    for (int i = 0; i < kStreams; ++i) {
      const std::string name = absl::StrCat(i);
      sends.push_back(session().Send(name, View(data.emplace_back(Pattern(kSize, i))), {.to = kA}));
      sends.push_back(session().End(name, {.to = kA}));
    }
    for (const Future<void>& send : sends) ASSERT_OK(send.Wait());
  });
  Start();
  std::vector<Future<Message>> at_another_step(kStreams);
  for (int i = 0; i < kStreams; ++i)
    at_another_step[i] = session().Recv(absl::StrCat(i), {.source = kB, .step = 1});
  sender.Signal();
  for (int i = kStreams; i-- > 0;) {
    ExpectPattern(absl::StrCat(i), kSize, i, {.source = kB});
    EXPECT_TRUE(IsEndOfStream(at_another_step[i].Wait().status()));
    EXPECT_TRUE(IsEndOfStream(session().Recv(absl::StrCat(i), {.source = kAny}).Wait().status()));
  }
}

TEST_P(Conformance, FullBudgetLeavesOtherSendersAlone) {
  worker_options_.receive_budget = kBudget;
  PeerProcess& flooder = AddPeer(kB, [&] {
    const Flood flood(session());
    const absl::Status held =
        SendPattern("flood", kSize, 0, {.to = kA, .timeout = absl::Milliseconds(50)});
    EXPECT_THAT(held, Fails(kDeadlineExceeded, "not delivered"));
    SignalTest();
    AwaitTest();
  });
  PeerProcess& other = AddPeer(kC, [&] {
    AwaitTest();
    ASSERT_OK(SendPattern("flood", kLarge, 1, {.to = kA}));
  });
  Start();
  flooder.Await();
  other.Signal();
  ExpectPattern("flood", kLarge, 1, {.source = kC});
  flooder.Signal();
}

TEST_P(Conformance, SendWaitsForItsReceiveUnlessItIsEager) {
  AddPeer(kB, [&] {
    const Data data = Pattern(8, 1);
    const Future<void> sent = session().Send("x", View(data), {.to = kA});
    Sync(kA);
    EXPECT_EQ(sent.done(), GetParam().eager);
    Sync(kA);
    EXPECT_OK(sent.Wait());
  });
  Start();
  Sync(kB);
  Sync(kB);
  ExpectPattern("x", 8, 1, {.source = kB});
}

}  // namespace
}  // namespace tensorferry
