#include "dataplane/link/probe_queue.h"

#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

class Probes : public testing::Test {
 protected:
  Probes() { engine_.Stop(); }  // Only the test moves things.
  ~Probes() override {
    const ProgressEngine::Lock lock(engine_);
    tickets_.clear();
  }

  void Enter(size_t count, Nanos longest) {
    const ProgressEngine::Lock lock(engine_);
    while (tickets_.size() < count) {
      tickets_.push_back(
          queue_.Enter(longest, [this, index = tickets_.size()] { started_.push_back(index); }));
    }
  }
  void Poll() {
    const ProgressEngine::Lock lock(engine_);
    for (size_t i = 0; i < 2 * tickets_.size(); ++i) engine_.Drain();
  }

  ProgressEngine engine_;
  ProbeQueue queue_{engine_};
  std::vector<ProbeQueue::Ticket> tickets_;
  std::vector<size_t> started_;
};

TEST_F(Probes, AFewRunAtOnceAndEachThatEndsLetsInTheNext) {
  constexpr size_t kRunning = ProbeQueue::kMaxRunning;
  Enter(1000, 1h);
  Poll();
  EXPECT_EQ(started_.size(), kRunning);
  EXPECT_FALSE(queue_.WasBusyWithin(1min));
  {
    const ProgressEngine::Lock lock(engine_);
    queue_.NoteSuccess();
    tickets_[3].Reset();
    tickets_[kRunning].Reset();
  }
  Poll();
  EXPECT_EQ(started_.size(), kRunning + 1);
  EXPECT_EQ(started_.back(), kRunning + 1);
  EXPECT_TRUE(queue_.WasBusyWithin(1min));
}

TEST_F(Probes, ThoseWhosePeersWaitTooHoldUpNoOthersForGood) {
  Enter(1000, 0s);
  Poll();
  EXPECT_EQ(started_.size(), 1000);
}

}  // namespace
}  // namespace tensorferry
