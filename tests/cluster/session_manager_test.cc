#include "runtime/session/session_manager.h"

#include <future>

#include "base/status.h"
#include "runtime/calls/call_message.h"
#include "runtime/rendezvous/aborted_steps.h"
#include "tensorferry/errors.h"
#include "tests/cluster/node.h"

namespace tensorferry {
namespace {

struct Counter : Resource {};

class WorkerSessions : public testing::Test {
 protected:
  absl::Status Create(uint64_t handle, Resources resources, const char* job = "a") {
    const ProgressEngine::Lock lock(*node_.engine);
    return node_.sessions.Create(handle, {"s", {job}, {DeviceId()}, resources});
  }
  void Delete(uint64_t handle) {
    std::shared_ptr<WorkerSession> deleted;
    const ProgressEngine::Lock lock(*node_.engine);
    deleted =
        node_.sessions.Delete(handle, {absl::AbortedError("closed"), absl::AbortedError("closed")});
  }
  absl::StatusOr<WorkerSession*> Find(uint64_t handle) {
    const ProgressEngine::Lock lock(*node_.engine);
    return node_.sessions.Find(handle);
  }
  ResourceManager& ResourcesOf(uint64_t handle) {
    return *Must(Must(Find(handle))->devices.Find(DeviceId()))->resources;
  }

  Node node_{{"a"}, 1};
};

TEST_F(WorkerSessions, SharedOnesHaveOneResourceManagerThatOutlivesThem) {
  ASSERT_OK(Create(1, Resources::kBorrowed));
  const auto counter = std::make_shared<Counter>();
  ASSERT_OK(ResourcesOf(1).Add("c", "n", counter));
  Delete(1);
  ASSERT_OK(Create(2, Resources::kBorrowed));
  EXPECT_EQ(Must(ResourcesOf(2).Find<Counter>("c", "n")), counter);
  EXPECT_THAT(ResourcesOf(2).Add("c", "n", counter), Fails(kAlreadyExists));
  EXPECT_EQ(&ResourcesOf(2), &ResourcesOf(SessionManager::kDefaultHandle));
}

TEST_F(WorkerSessions, IsolatedOnesHaveTheirOwnWhichGoesWithThem) {
  ASSERT_OK(Create(1, Resources::kPrivate));
  ASSERT_OK(Create(2, Resources::kPrivate));
  ASSERT_OK(ResourcesOf(1).Add("c", "n", std::make_shared<Counter>()));
  const std::weak_ptr<Counter> counter = Must(ResourcesOf(1).Find<Counter>("c", "n"));
  EXPECT_THAT(ResourcesOf(2).Find<Counter>("c", "n"), Fails(kNotFound));
  Delete(1);
  EXPECT_TRUE(counter.expired());
}

TEST_F(WorkerSessions, RenamedWorkerHasRenamedDevicesOverTheSameResources) {
  ASSERT_OK(Create(1, Resources::kBorrowed, "alias"));
  const DeviceManager& devices = Must(Find(1))->devices;
  EXPECT_OK(devices.Find(Must(DeviceName::Parse("alias/0/cpu:0"))));
  EXPECT_THAT(devices.Find(Must(DeviceName::Parse("a/0/cpu:0"))),
              Fails(kInvalidArgument, "not a device of this worker"));
  EXPECT_THAT(devices.Find(Must(DeviceName::Parse("cpu:1"))),
              Fails(kNotFound, "it has /device:CPU:0"));
  EXPECT_EQ(&ResourcesOf(1), &ResourcesOf(SessionManager::kDefaultHandle));
}

TEST_F(WorkerSessions, EmptyAndUnknownHandles) {
  EXPECT_THAT(Create(SessionManager::kDefaultHandle, Resources::kPrivate), Fails(kInvalidArgument));
  Delete(SessionManager::kDefaultHandle);
  EXPECT_OK(Find(SessionManager::kDefaultHandle));
  EXPECT_THAT(Find(9), Fails(kAborted, "may have restarted"));
  Delete(9);
  EXPECT_THAT(Create(9, Resources::kPrivate), Fails(kAborted, "closed"));
}

TEST_F(WorkerSessions, TransfersEndBeforeTheDevicesGo) {
  struct Witness : Resource {
    ~Witness() override { *receive_was_done = receive->done(); }
    const Future<Message>* receive = nullptr;
    bool* receive_was_done = nullptr;
  };
  ASSERT_OK(Create(1, Resources::kPrivate));
  const Future<Message> receive = node_.Recv({.source = kAny});
  bool receive_was_done = false;
  auto witness = std::make_shared<Witness>();
  witness->receive = &receive;
  witness->receive_was_done = &receive_was_done;
  ASSERT_OK(ResourcesOf(1).Add("c", "n", std::move(witness)));
  Delete(1);
  EXPECT_TRUE(receive_was_done);
}

TEST_F(WorkerSessions, AbortingWithAnExpiredWaitEndsTransfersForGood) {
  ASSERT_OK(Create(1, Resources::kPrivate));
  const Future<Message> receive = node_.Recv({.source = kAny});
  const absl::Status expired = receive.Wait(absl::ZeroDuration()).status();
  ASSERT_TRUE(IsStillPending(expired));
  {
    const ProgressEngine::Lock lock(*node_.engine);
    Must(node_.sessions.Find(1))->rendezvous->AbortStep(0, expired);
  }
  EXPECT_THAT(receive.Wait(), Fails(kDeadlineExceeded));
  EXPECT_FALSE(IsStillPending(receive.Wait().status()));
}

TEST(CallErrors, KeepTheSecondaryMarkAndLoseTheHint) {
  const absl::Status error = absl::AbortedError("over");
  EXPECT_EQ(DecodeError(EncodeError(WithHint(error, "try again"))), error);
  EXPECT_EQ(DecodeError(EncodeError(AsSecondary(error))), AsSecondary(error));
}

TEST(AbortedSteps, NeighboursWithOneStatusShareAnEntry) {
  AbortedSteps steps;
  for (int64_t step : {0, 2, 1, 3, -1}) steps.Add(step, absl::AbortedError("over"));
  steps.Add(4, absl::InternalError("failed"));
  steps.Add(1, absl::InternalError("too late"));
  EXPECT_EQ(steps.run_count(), 2);
  EXPECT_THAT(steps.Find(1), Fails(kAborted));
  EXPECT_THAT(steps.Find(4), Fails(kInternal));
  EXPECT_OK(steps.Find(-2));
  EXPECT_OK(steps.Find(5));
}

}  // namespace
}  // namespace tensorferry
