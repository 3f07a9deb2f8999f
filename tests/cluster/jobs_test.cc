// Datasets and jobs when nothing goes wrong but what their users ask.

#include <future>

#include "tests/cluster/job_cluster.h"
#include "tests/support/log_capture.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using State = JobInfo::State;

TEST_F(Jobs, DatasetsAreCreatedListedReadAndDeletedAtAnyLength) {
  Dataset dataset{.source = "mine", .args = {{"a", 1.5}, {"b", std::string("x")}}};
  // More than one request can carry.
  for (int64_t i = 0; i < 5000; ++i)
    dataset.tasks.push_back({absl::StrCat(std::string(4000, '\xff'), i), i});
  auto other_rank = std::async([&] { return client_.CreateDataset("long", dataset); });
  ASSERT_OK(client_.CreateDataset("long", dataset));
  EXPECT_OK(other_rank.get());
  EXPECT_OK(client_.CreateDataset("long", dataset));
  const Dataset read = Must(client_.ReadDataset("long"));
  EXPECT_TRUE(read.tasks == dataset.tasks && read.args == dataset.args && read.source == "mine");
  dataset.tasks.back().stop = 9999;
  EXPECT_THAT(client_.CreateDataset("long", dataset), Fails(kAlreadyExists, "other contents"));

  Submit({{{"relative.npy"}}});
  EXPECT_EQ(Must(client_.ReadDataset("d")).tasks[0].name,
            std::filesystem::absolute("relative.npy"));
  const std::vector<DatasetInfo> listed = Must(client_.ListDatasets());
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(std::tie(listed[0].source, listed[1].tasks), std::tuple("npy", 5000));
  EXPECT_THAT(client_.DeleteDataset("d"), Fails(kFailedPrecondition, "\"j\" is reading it"));
  ASSERT_OK(client_.CancelJob("j"));
  EXPECT_OK(client_.DeleteDataset("d"));
  EXPECT_THAT(client_.ReadDataset("d"), Fails(kNotFound, "\"d\""));
}

TEST_F(Jobs, BadRequestsNameTheirCause) {
  const auto create = [&](const Dataset& dataset) { return client_.CreateDataset("d", dataset); };
  EXPECT_THAT(create({}), Fails(kInvalidArgument, "no tasks"));
  EXPECT_THAT(create({{{"", 0, 4}}}), Fails(kInvalidArgument, "task 0", "names no file"));
  EXPECT_THAT(create({{{"a"}, {"b", 5, 4}}}), Fails(kInvalidArgument, "task 1", "start"));
  EXPECT_THAT(create({{{"a"}}, "", {{"bach", 2}}}), Fails(kInvalidArgument, "\"bach\""));
  EXPECT_THAT(create({{{"a"}}, "", {{"batch", 0}}}), Fails(kInvalidArgument, "from 1 up"));
  EXPECT_THAT(create({{{"a"}}, "s", {{"x", std::string("\xff")}}}),
              Fails(kInvalidArgument, "UTF-8"));
  EXPECT_THAT(client_.CreateDataset("", {{{"a"}}}), Fails(kInvalidArgument, "name"));
  EXPECT_THAT(client_.SubmitJob("d"), Fails(kNotFound, "no dataset \"d\""));

  Submit(PatternDataset(1));
  const auto submit = [&](const JobOptions& job) { return client_.SubmitJob("d", job); };
  EXPECT_OK(submit({.name = "j"}));
  EXPECT_THAT(submit({.name = "j", .epochs = 2}), Fails(kAlreadyExists, "other settings"));
  EXPECT_THAT(submit({.epochs = -1}), Fails(kInvalidArgument, "epochs"));
  EXPECT_THAT(submit({.filters = {"/job:1"}}), Fails(kInvalidArgument, "/job:1"));
  EXPECT_THAT(submit({.output = {{"d", "/x"}}}), Fails(kAlreadyExists, "\"d\""));
  EXPECT_THAT(submit({.output = {{"out"}}}), Fails(kInvalidArgument, "folder"));
  ASSERT_OK(submit({.name = "batch", .output = {{"out", "/x"}}}));
  EXPECT_THAT(submit({.output = {{"out", "/x"}}}), Fails(kAlreadyExists, "\"batch\" is making"));
  EXPECT_THAT(client_.CreateDataset("out", {{{"a"}}}), Fails(kAlreadyExists, "is making"));
  EXPECT_EQ(Must(client_.ListJobs()).size(), 2);

  EXPECT_THAT(trainer_.Consume("batch"), Fails(kFailedPrecondition, "batch job"));
  EXPECT_THAT(trainer_.Consume("j", {.device = "cpu:7"}), Fails(kNotFound, "CPU:7"));
  EXPECT_THAT(trainer_.Consume("j", {.prefetch = 0}), Fails(kInvalidArgument, "prefetch"));
  EXPECT_THAT(trainer_.Consume("typo", {.timeout = absl::Milliseconds(500)}),
              Fails(kDeadlineExceeded, "\"typo\""));
  EXPECT_THAT(Info().consumers, IsEmpty());
  EXPECT_THAT(TryWorker("w/0", {.ops = {{.name = "npy", .source = Patterns().source}}}),
              Fails(kInvalidArgument, "built-in"));
  EXPECT_THAT(TryWorker("w/0", {.data_dirs = {folder_}}), Fails(kInvalidArgument, folder_));
}

TEST_F(Jobs, ConsumersShareEveryElementOfEveryEpoch) {
  const std::array workers = {StartSource("data/0"), StartSource("data/1")};
  Worker other = StartWorker("trainer/1");
  auto early = std::async([&] {
    Consumer consumer = Must(other.Consume("j", {.max_tasks = 2}));  // Before there is a job.
    return Take(consumer);
  });
  Submit(PatternDataset(12, 40'000), {.epochs = 2, .shuffle_seed = 3, .min_consumers = 2});
  Consumer consumer = Consume({.max_tasks = 2});
  const Ints mine = Take(consumer);
  const Ints others = early.get();
  EXPECT_FALSE(mine.empty() || others.empty());
  EXPECT_EQ(Sorted(mine, others), Sorted(Below(120), Below(120)));

  const JobInfo job = Must(client_.WaitJob("j"));
  EXPECT_EQ(std::tie(job.tasks, job.finished, job.elements), std::tuple(24, 24, 240));
  ASSERT_EQ(job.workers.size(), 2);
  EXPECT_EQ(job.workers[0].finished + job.workers[1].finished, 24);
  EXPECT_GT(job.workers[0].time, absl::ZeroDuration());
  consumer.Close();
  EXPECT_FALSE(Must(consumer.Next()).has_value());
  EXPECT_TRUE(Eventually([&] { return Must(client_.Describe()).sessions.empty(); }));
}

TEST_F(Jobs, SeedFixesTheOrderAndEachEpochCanBeTakenApart) {
  const Worker worker = StartSource("data/0");
  std::vector<Ints> orders;
  for (int run = 0; run < 2; ++run) {
    Submit(PatternDataset(8), {.epochs = 2, .shuffle_seed = 5});
    for (int epoch = 0; epoch < 2; ++epoch) {
      Consumer consumer = Consume({.last_epoch = epoch});
      EXPECT_EQ(Sorted(orders.emplace_back(Take(consumer))), Below(80));
    }
  }
  EXPECT_NE(orders[0], Below(80));
  EXPECT_NE(orders[0], orders[1]);
  EXPECT_EQ(std::tie(orders[0], orders[1]), std::tie(orders[2], orders[3]));
}

TEST_F(Jobs, ConsumerThatIsBehindHoldsBackItsSourceAndNoOtherConsumer) {
  std::atomic<int> begun = 0;
  const Worker worker = StartSource("data/0", [&](SourceContext& context, int64_t) {
    begun += context.task_index() == 0 ? 1 : 0;
    return absl::OkStatus();
  });
  Submit(PatternDataset(5, 100'000));
  Consumer slow = Consume({.prefetch = 3});
  ASSERT_TRUE(Eventually([&] { return begun == 4; }));
  Consumer fast = Consume();
  const Ints taken = Take(fast);
  EXPECT_EQ(taken.size(), 40);
  EXPECT_EQ(begun, 4);
  EXPECT_EQ(Sorted(taken, Take(slow)), Below(50));
}

TEST_F(Jobs, ConsumerThatClosesOrStopsHandsOverExactlyWhatItHasNotTaken) {
  const Worker worker = StartSource("data/0");
  Submit(PatternDataset(6), {.tasks_per_worker = 3});
  Consumer first = Consume();
  Ints taken = Take(first, 13);
  first.Close();
  EXPECT_THAT(first.Next(), Fails(kCancelled, "closed"));
  Worker leaving = StartWorker("trainer/1");
  Consumer second = Must(leaving.Consume("j"));
  taken = Sorted(taken, Take(second, 21));
  leaving.Stop();
  EXPECT_THAT(second.Next(), Fails(kCancelled, "stopped"));
  Consumer third = Consume();
  EXPECT_EQ(Sorted(taken, Take(third)), Below(60));
  EXPECT_EQ(Must(client_.WaitJob("j")).elements, 60);
}

TEST_F(Jobs, JobSucceedsOnceItsLastElementIsTaken) {
  const Worker worker = StartSource("data/0");
  Submit(PatternDataset(2));
  Consumer consumer = Consume();
  EXPECT_EQ(Take(consumer, 20), Below(20));
  EXPECT_OK(client_.WaitJob("j"));
  const LogCapture log;
  EXPECT_FALSE(Must(Consume().Next()).has_value());
  EXPECT_THAT(log.text(), HasSubstr("has finished already"));
}

TEST_F(Jobs, WaitsSayWhatIsMissingAndCanBeCancelledOrGoOn) {
  const Worker unfit = StartSource("other/0");
  Submit(PatternDataset(1), {.filters = {"/job:data"}, .min_consumers = 2});
  Consumer consumer = Consume();
  EXPECT_THAT(consumer.Next({absl::Milliseconds(10)}),
              Fails(kDeadlineExceeded, "\"j\"", "filters", "the source \"patterns\""));
  std::stop_source cancel;
  auto waiting = std::async([&] { return consumer.Next({.cancel = cancel.get_token()}); });
  const Worker worker = StartSource("data/0");
  ASSERT_TRUE(Eventually([&] { return Info().waiting_for.starts_with("it has 1 of the 2"); }));
  EXPECT_THAT(client_.WaitJob("j", {absl::ZeroDuration()}), Fails(kDeadlineExceeded, "0 of 1"));
  cancel.request_stop();
  EXPECT_THAT(waiting.get(), Fails(kCancelled));
  Consumer second = Consume();
  const Ints taken = Take(consumer);
  EXPECT_EQ(Sorted(taken, Take(second)), Below(10));
}

TEST_F(Jobs, CancellingEndsConsumersAndSources) {
  Gate gate;
  const Worker worker = StartSource("data/0", [&](SourceContext& context, int64_t) {
    ++gate.entered;
    gate.cancelled += Eventually([&] { return context.cancelled().stop_requested(); }) ? 1 : 0;
    return absl::OkStatus();
  });
  Submit(PatternDataset(3));
  Consumer consumer = Consume();
  gate.AwaitEntries(1);
  EXPECT_EQ(Must(client_.CancelJob("j")).state, State::kCancelled);
  EXPECT_THAT(consumer.Next(), Fails(kAborted, "was cancelled"));
  EXPECT_THAT(trainer_.Consume("j"), Fails(kAborted, "was cancelled"));
  EXPECT_TRUE(Eventually([&] { return gate.cancelled == 1; }));
}

TEST_F(Jobs, JobThatNobodyConsumesIsCollectedAndOldOnesAreForgotten) {
  Submit(PatternDataset(1), {.lease = absl::Seconds(2)});
  Consumer consumer = Consume();
  ASSERT_TRUE(Eventually([&] { return Info().elapsed > absl::Seconds(2.2); }));
  EXPECT_EQ(Info().state, State::kRunning);
  consumer.Close();
  EXPECT_THAT(client_.WaitJob("j"), Fails(kAborted, "collected", "lease"));

  for (int i = 0; i < 100; ++i) ASSERT_OK(client_.CancelJob(Must(client_.SubmitJob("d")).name));
  EXPECT_TRUE(Eventually([&] { return absl::IsNotFound(client_.DescribeJob("j").status()); }));
  EXPECT_EQ(Must(client_.ListJobs()).size(), 100);
}

TEST_F(Jobs, BatchJobCommitsItsOutputOnlyOnceAllHasSucceeded) {
  std::atomic<bool> open = false;
  std::atomic<bool> broken = true;
  const Worker worker = StartSource("data/0", [&](SourceContext&, int64_t number) {
    if (number != 25) return absl::OkStatus();
    return broken || !Eventually([&] { return open.load(); }) ? Invalid("no") : absl::OkStatus();
  });
  const JobOptions job{.output = {{"out", folder_}}};
  Submit(PatternDataset(3, 1000), job);
  EXPECT_THAT(client_.WaitJob("j"), Fails(kAborted, "task 2 (20 to 30) failed 3 times"));
  EXPECT_THAT(client_.ReadDataset("out"), Fails(kNotFound));

  broken = false;
  Submit(PatternDataset(3, 1000), job);
  ASSERT_TRUE(Eventually([&] { return Info().finished == 2; }));
  EXPECT_THAT(client_.ReadDataset("out"), Fails(kNotFound));
  open = true;
  EXPECT_EQ(Must(client_.WaitJob("j")).elements, 30);
  ASSERT_OK(client_.SubmitJob("out", {.name = "j"}));
  Consumer consumer = Consume();
  EXPECT_EQ(Take(consumer), Below(30));
}

TEST_F(Jobs, SinkThatLeavesElementsFailsAndSkippedTasksAreLeftOut) {
  const Op sink{.name = "picky", .sink = [](SinkContext& context) {
                  while (context.task_index() != 1 && Must(context.Next())) {
                  }
                  return absl::OkStatus();
                }};
  const Worker worker = StartWorker("data/0", {.ops = {Patterns(), sink}});
  Submit(PatternDataset(3), {.skip_failed = true, .output = {{"out", "s3://bucket/", "picky"}}});
  const JobInfo job = Must(client_.WaitJob("j"));
  ASSERT_EQ(job.skipped_tasks.size(), 1);
  EXPECT_THAT(job.skipped_tasks[0].error, HasSubstr("before it had taken every element"));
  const auto named = [](const char* end) {
    return testing::Field(&Task::name,
                          testing::MatchesRegex(absl::StrCat("s3://bucket/[0-9a-f]+-0+", end)));
  };
  EXPECT_THAT(Must(client_.ReadDataset("out")).tasks, ElementsAre(named("0"), named("2")));
}

}  // namespace
}  // namespace tensorferry
