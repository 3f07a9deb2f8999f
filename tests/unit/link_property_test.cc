// Two ends of a link, which send, pull, take back and stall in a random order.

#include "tests/support/link_end.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

void DeliverOne(LinkEnd& from, LinkEnd& to) {
  if (from.connection->wire.empty()) return;
  const QueueConnection::Item item = std::move(from.connection->wire.front());
  from.connection->wire.pop_front();
  item.chunk ? to.link->OnChunk(*item.chunk, item.bytes) : to.link->OnPacket(item.bytes);
}

void DisturbReception(std::mt19937& random, Reception& reception) {
  if (reception.arrival == nullptr || reception.arrival->eager() || random() % 4 != 0) {
    return reception.Pull();
  }
  if (reception.pulled && !reception.arrival->started()) {
    reception.pulled = false;
    return reception.arrival->Unpull();
  }
  reception.arrival->Reject(absl::AbortedError("rejected"));
  reception.End(/*whole=*/false);
}

void ActAtRandom(std::mt19937& random, LinkEnd& end, LinkEnd& peer) {
  const auto recent = [&](auto& all) -> auto& {
    return all[all.size() - 1 - random() % std::min<size_t>(all.size(), 6)];
  };
  const auto choice = random() % 100;
  if (choice < 6) return end.Send(random() % 2 == 0 ? random() % 40 : random() % 400);
  if (choice < 8 && !end.sent.empty()) {
    TestMessage& message = recent(end.sent);
    if (message.settled()) return;
    return end.channel->Withdraw(message, absl::CancelledError(""), absl::AbortedError(""));
  }
  if (choice < 24 && !end.receptions.empty())
    return DisturbReception(random, recent(end.receptions));
  choice < 62 ? end.connection->Release() : DeliverOne(end, peer);
}

bool MoveEverything(LinkEnd& end, LinkEnd& peer) {
  end.Do([&] {
    for (Reception& reception : end.receptions) reception.Pull();
  });
  end.Do([&] { end.connection->Release(); });
  const bool moved = !end.connection->wire.empty();
  while (!end.connection->wire.empty()) end.Do([&] { DeliverOne(end, peer); });
  return moved;
}

// Returns how many messages landed.
size_t ExpectPromisesKept(const LinkEnd& sender, const LinkEnd& receiver) {
  std::set<int64_t> landed;
  int64_t last = -1;
  for (const Reception& reception : receiver.receptions) {
    EXPECT_GT(reception.number, std::exchange(last, reception.number)) << "out of order";
    if (!reception.landed) continue;
    landed.insert(reception.number);
    EXPECT_EQ(reception.data,
              Pattern(sender.sent.at(reception.number).data.size(), reception.number));
  }
  for (const TestMessage& message : sender.sent) {
    const bool arrived = landed.contains(message.envelope.key.step);
    EXPECT_EQ(message.outcomes, 1);
    EXPECT_TRUE(message.status.ok() ? arrived : message.may_have_arrived || !arrived)
        << "message " << message.envelope.key.step << ": " << message.status;
  }
  return landed.size();
}

TEST(LinkProperties, EverySendEndsOnceAndTellsTheTruth) {
  ProgressEngine engine;
  engine.Stop();
  size_t landed = 0;
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    LinkEnd a(engine);
    LinkEnd b(engine);
    for (int step = 0; step < 1500; ++step) {
      a.Do([&] { random() % 2 == 0 ? ActAtRandom(random, a, b) : ActAtRandom(random, b, a); });
    }
    if (seed % 2 == 0) {  // The link breaks, and what was on the wire is lost.
      a.Close();
      b.Close();
    }
    for (int quiet = 0; quiet < 4;) {
      quiet = MoveEverything(a, b) + MoveEverything(b, a) > 0 ? 0 : quiet + 1;
    }
    EXPECT_EQ(a.link->failed() || b.link->failed(), seed % 2 == 0);
    landed += ExpectPromisesKept(a, b) + ExpectPromisesKept(b, a);
  }
  EXPECT_GT(landed, 5000);
}

}  // namespace
}  // namespace tensorferry
