// Two ends of a link, which send, pull, take back and stall in a random order.

#include "tests/support/link_end.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

void DeliverOne(LinkEnd& from, LinkEnd& to) {
  if (from.connection->wire.empty()) return;
  const QueueConnection::Item item = std::move(from.connection->wire.front());
  from.connection->wire.pop_front();
  to.connection->Deliver(item);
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
  const bool moved = !end.connection->wire.empty() || !end.connection->reads.idle();
  end.Do([&] { end.connection->reads.EndOne(); });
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

// Replaces the connection between two ends, each of which learns of that in its own time.
class Saboteur {
 public:
  Saboteur(std::mt19937& random, LinkEnd& a, LinkEnd& b) : random_(random), ends_{&a, &b} {}

  // Whether both ends are on one connection. Otherwise what they send is lost or held up.
  bool in_step() const { return next_[0] == nullptr && next_[1] == nullptr; }
  int generations() const { return generation_; }

  void Act() {
    const size_t side = random_() % 2;
    if (!in_step()) return Switch(side);
    if (!closing_.empty() && random_() % 2 == 0) return FinishClosing();
    if (random_() % 12 != 0) return;
    if (random_() % 2 == 0) {  // Otherwise they move to a better one.
      ends_[side]->connection->Break();
      ends_[side]->connection->reads.EndOne(/*failed=*/true);
    }
    ++generation_;
    const bool reads = random_() % 8 != 0;
    for (auto& next : next_) next = std::make_shared<QueueConnection>(reads);
  }

  void Switch(size_t side) {
    if (next_[side] == nullptr) return;
    LinkEnd& end = *ends_[side];
    end.connection->closes_slowly = random_() % 2 == 0;
    closing_.push_back(std::exchange(end.connection, std::move(next_[side])));
    end.link->Reconnect(end.connection, {}, generation_);
  }

  void FinishClosing() {
    for (const auto& connection : std::exchange(closing_, {})) connection->FinishClosing();
  }

 private:
  std::mt19937& random_;
  const std::array<LinkEnd*, 2> ends_;
  std::array<std::shared_ptr<QueueConnection>, 2> next_;
  std::vector<std::shared_ptr<QueueConnection>> closing_;
  uint16_t generation_ = 0;
};

// As the answer to a request that carried its pull, which may be of an earlier connection.
void SendLarge(std::mt19937& random, LinkEnd& end, int generation) {
  TestMessage& message = end.sent.emplace_back(4096 + random() % 16384, std::ssize(end.sent));
  if (random() % 2 == 0) {
    message.early_pull = {.readers = BitOf(ReadMechanism::kTransport),
                          .generation = static_cast<uint16_t>(generation - random() % 2)};
  }
  end.channel->Send(message);
}

TEST(LinkProperties, ReplacingTheConnectionLosesRepeatsAndSpoilsNothing) {
  ProgressEngine engine;
  engine.Stop();
  size_t landed = 0;
  int generations = 0;
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    LinkEnd a(engine, /*reconnects=*/true);
    LinkEnd b(engine, /*reconnects=*/true);
    a.pulls_on_arrival = true;
    Saboteur saboteur(random, a, b);
    for (int step = 0; step < 3000; ++step) {
      a.Do([&] {
        LinkEnd& end = random() % 2 == 0 ? a : b;
        LinkEnd& peer = &end == &a ? b : a;
        const auto choice = random() % 100;
        if (choice < 4) return saboteur.Act();
        if (choice < 5) return SendLarge(random, end, saboteur.generations());
        if (choice < 12) return end.connection->reads.EndOne();
        if (!saboteur.in_step()) return end.connection->Release();
        if (choice < 30) return ActAtRandom(random, end, peer);
        end.connection->Release();
        if (choice < 90) DeliverOne(end, peer);
      });
    }
    for (size_t side : {0, 1}) a.Do([&] { saboteur.Switch(side); });
    a.Do([&] { saboteur.FinishClosing(); });
    for (int quiet = 0; quiet < 4;) {
      quiet = MoveEverything(a, b) + MoveEverything(b, a) > 0 ? 0 : quiet + 1;
    }
    EXPECT_FALSE(a.link->failed() || b.link->failed());
    for (const LinkEnd* end : {&a, &b}) {
      for (const TestMessage& message : end->sent)
        EXPECT_FALSE(absl::IsUnavailable(message.status)) << message.status;
    }
    landed += ExpectPromisesKept(a, b) + ExpectPromisesKept(b, a);
    generations += saboteur.generations();
  }
  EXPECT_GT(landed, 3000);
  EXPECT_GT(generations, 500);
}

}  // namespace
}  // namespace tensorferry
