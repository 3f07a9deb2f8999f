// Jobs whose tasks fail or stick, and whose workers and master come and go.

#include "absl/strings/match.h"

#include "tests/cluster/job_cluster.h"

namespace tensorferry {
namespace {

using testing::HasSubstr;

// Stays in element 14 until it is `let_go`, whether or not it is still wanted.
struct StuckSource {
  BeforeElement before() {
    return [this](SourceContext&, int64_t number) {
      if (number == 14 && !caught.exchange(true))
        EXPECT_TRUE(Eventually([&] { return let_go.load(); }));
      return absl::OkStatus();
    };
  }

  std::atomic<bool> caught = false;
  std::atomic<bool> let_go = false;
};

TEST_F(Jobs, TaskThatFailsThreeTimesFailsItsJobOrIsSkippedAndOtherJobsGoOn) {
  const Worker worker = StartSource("data/0", [](SourceContext& context, int64_t number) {
    if (number == 13 && context.args().contains("bad")) throw std::runtime_error("bad \x1b sample");
    return absl::OkStatus();
  });
  ASSERT_OK(client_.CreateDataset("good", PatternDataset(3)));
  Consumer bystander = Must(trainer_.Consume(Must(client_.SubmitJob("good")).name));
  Dataset dataset = PatternDataset(3);
  dataset.args["bad"] = true;
  Submit(dataset);
  absl::StatusOr<Consumer> doomed = trainer_.Consume("j");
  absl::Status status = doomed.status();
  while (status.ok()) status = doomed->Next().status();
  EXPECT_THAT(status,
              Fails(kAborted, "task 1 (10 to 20) failed 3 times", "/job:data", "bad \\x1b sample"));
  EXPECT_EQ(Info().workers[0].failed, 3);

  Submit(dataset, {.skip_failed = true});
  Consumer consumer = Consume();
  Ints taken = Take(consumer);
  EXPECT_EQ(std::set(taken.begin(), taken.end()).size(), taken.size());
  std::erase_if(taken, [](int64_t number) { return number >= 10 && number < 13; });
  EXPECT_EQ(taken.size(), 20);
  const JobInfo job = Must(client_.WaitJob("j"));
  EXPECT_EQ(std::tie(job.finished, job.skipped, job.skipped_tasks.at(0).task), std::tuple(2, 1, 1));
  EXPECT_THAT(job.skipped_tasks[0].error, HasSubstr("bad"));
  EXPECT_EQ(Take(bystander), Below(30));
}

TEST_F(Jobs, OneBrokenWorkerFailsNoJob) {
  std::atomic<int> failures = 0;
  const Worker sound = StartSource("data/1", [&](auto&, auto) {
    return Eventually([&] { return failures >= 5; }) ? absl::OkStatus() : Invalid("too few");
  });
  Submit(PatternDataset(10));
  Consumer consumer = Consume();
  ASSERT_TRUE(Eventually([&] { return Info().running == 1; }));
  const Worker broken =
      StartSource("data/0", [&](auto&, auto) { return ++failures, Invalid("no disk"); });
  EXPECT_EQ(Sorted(Take(consumer)), Below(100));
}

TEST_F(Jobs, StuckTaskGoesOnElsewhereButAWaitingOneIsNotStuck) {
  StuckSource stuck;
  const Worker worker = StartSource("data/0", stuck.before());
  Submit(PatternDataset(3, 100'000), {.stall_timeout = absl::Seconds(1)});
  Consumer consumer = Consume({.prefetch = 1});
  ASSERT_TRUE(Eventually([&] { return Info().elapsed > absl::Seconds(1.5); }));
  Ints taken = Take(consumer, 17);
  stuck.let_go = true;
  EXPECT_EQ(Sorted(taken, Take(consumer)), Below(30));
  EXPECT_EQ(Must(client_.WaitJob("j")).workers[0].failed, 1);
}

TEST_F(Jobs, DrainingWorkerGivesItsTasksBackWithoutBlame) {
  StuckSource stuck;
  Worker leaving = StartWorker(
      "data/0", {.shutdown = {.wait_for_coordinator = true}, .ops = {Patterns(stuck.before())}});
  Submit(PatternDataset(3));
  Consumer consumer = Consume();
  const Ints taken = Take(consumer, 14);
  leaving.Shutdown();
  const Worker added = StartSource("data/1");
  EXPECT_EQ(Sorted(taken, Take(consumer)), Below(30));
  const JobInfo job = Must(client_.WaitJob("j"));
  EXPECT_EQ(job.workers[0].failed, 0);
  EXPECT_EQ(job.workers[1].finished, 2);
  stuck.let_go = true;
}

TEST_F(Jobs, ConsumerThatCannotBeReachedFailsAloneAndCostsNoTask) {
  RestartMaster({.heartbeat_interval = absl::Milliseconds(250), .heartbeat_misses = 5});
  const Worker worker = StartWorker("data/0", {.transport = Transport::kShm, .ops = {Patterns()}});
  Worker apart = StartWorker("trainer/1", {.transport = Transport::kTcp});
  Submit(PatternDataset(2), {.skip_failed = true});
  EXPECT_THAT(Must(apart.Consume("j")).Next(), Fails(kAborted, "/job:data", "cannot reach", "tcp"));
  Consumer consumer = Consume();
  EXPECT_EQ(Sorted(Take(consumer)), Below(20));
}

TEST_F(Jobs, WorkerThatCannotReachAConsumerLeavesItToTheOthers) {
  const Worker apart = StartWorker("data/0", {.transport = Transport::kShm, .ops = {Patterns()}});
  Worker trainer = StartWorker("trainer/1", {.transport = Transport::kTcp});
  Submit(PatternDataset(3));
  Consumer consumer = Must(trainer.Consume("j"));
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(Info().waiting_for, "cannot reach"); }));
  const Worker near = StartSource("data/1");
  EXPECT_EQ(Sorted(Take(consumer)), Below(30));
  EXPECT_EQ(Must(client_.WaitJob("j")).workers[0].failed, 0);
}

TEST_F(Jobs, WorkersThatStopAmongQuickTasksAreNeverBlamed) {
  Submit(PatternDataset(100'000), {.tasks_per_worker = 4});
  Consumer consumer = Consume({.prefetch = 1});
  for (int i = 0; i < 10; ++i) {
    const Worker worker = StartSource(absl::StrCat("data/", i));
    Take(consumer, 100);
  }
  for (const WorkerHistory& worker : Info().workers) EXPECT_EQ(worker.failed, 0) << worker.name;
}

TEST_F(Jobs, DrainingClosesAConsumerAtOnce) {
  Worker leaving = StartWorker("trainer/1", {.shutdown = {.drain_timeout = absl::Hours(1)}});
  Submit(PatternDataset(1));
  Consumer consumer = Must(leaving.Consume("j"));
  leaving.Shutdown();
  EXPECT_THAT(consumer.Next(), Fails(kCancelled, "stopped"));
  EXPECT_TRUE(leaving.AwaitStop(absl::Seconds(30)));
}

TEST_F(Jobs, ElementThatTheConsumerCannotHoldIsItsErrorAndIsNotLost) {
  const Worker worker = StartSource("data/0");
  Worker small = StartWorker("trainer/1", {.allocation_limit = 1000});
  Submit(PatternDataset(2, 2000));
  Consumer failed = Must(small.Consume("j"));
  EXPECT_THAT(failed.Next(), Fails(kResourceExhausted, "allocation_limit"));
  ASSERT_TRUE(Eventually([&] { return Info().consumers.empty(); }));
  Consumer consumer = Consume();
  EXPECT_EQ(Sorted(Take(consumer)), Below(20));
}

TEST_F(Jobs, RestartedMasterGoesOnWithItsStateAndFailsJobsByNameWithout) {
  RestartMaster({.state_dir = folder_});
  StuckSource stuck;
  const Worker worker = StartSource("data/0", stuck.before());
  Submit(PatternDataset(4), {.epochs = 2});
  Consumer consumer = Consume({.last_epoch = 0});
  const Ints taken = Take(consumer, 14);
  RestartMaster({.state_dir = folder_});
  stuck.let_go = true;
  EXPECT_EQ(Sorted(taken, Take(consumer)), Below(40));
  EXPECT_EQ(Info().workers[0].failed, 0);

  consumer = Consume({.max_tasks = 1});
  RestartMaster();
  absl::Status status;
  while (status.ok()) status = consumer.Next().status();
  EXPECT_THAT(status, Fails(kAborted, "\"j\"", "restarted"));
}

}  // namespace
}  // namespace tensorferry
