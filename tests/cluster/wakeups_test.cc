// Workers that never spin, so that each step of a transfer depends on a wake-up.

#include <thread>

#include "tests/cluster/node.h"

namespace tensorferry {
namespace {

class WakeUps : public testing::TestWithParam<Transport> {
 protected:
  static Transports OpenChosen(ProgressEngine& engine) {
    return Must(Transports::Open(engine, GetParam(), {{Must(RouteTo("127.0.0.1"))}}));
  }

  void SetUp() override {
    for (Node* node : {&a_, &b_}) node->Learn({a_.member, b_.member});
  }

  void Echo(const Data& data, int times) {
    const std::jthread echo([&] {
      for (int i = 0; i < times; ++i) {
        const Future<Message> received = b_.Recv({"a/0"});
        ASSERT_OK(b_.Send(Must(received.Wait()).tensor.view(), "a/0").Wait());
      }
    });
    for (int i = 0; i < times; ++i) {
      ASSERT_OK(a_.Send(View(data), "b/0").Wait());
      ASSERT_TRUE(BytesOf(Must(a_.Recv({"b/0"}).Wait()).tensor) == data);
    }
  }

  // A loaded host may stall a test for that long a few times.
  void TearDown() override {
    EXPECT_LE(a_.engine->unwoken_sleeps() + b_.engine->unwoken_sleeps(), 10);
  }

  Node a_{{"a"}, 1, OpenChosen, /*cpu_quota=*/0};
  Node b_{{"b"}, 2, OpenChosen, /*cpu_quota=*/0};
};

TEST_P(WakeUps, NoneIsLostInRoundTrips) { Echo(Pattern(8, 1), 2000); }

TEST_P(WakeUps, NoneIsLostWhenAQueueIsFull) { Echo(Pattern(kLarge, 2), 15); }

TEST_P(WakeUps, NoneIsLostWhenNobodyWaits) {
  const Data data = Pattern(kLarge, 3);
  for (int i = 0; i < 15; ++i) {
    const Future<Message> received = b_.Recv({"a/0"});
    const Future<void> sent = a_.Send(View(data), "b/0");
    ASSERT_TRUE(Eventually([&] { return sent.done() && received.done(); }));
    ASSERT_OK(sent.Wait());
  }
}

INSTANTIATE_TEST_SUITE_P(, WakeUps, testing::Values(Transport::kShm, Transport::kTcp),
                         [](const auto& each) { return each.index == 0 ? "shm" : "tcp"; });

}  // namespace
}  // namespace tensorferry
