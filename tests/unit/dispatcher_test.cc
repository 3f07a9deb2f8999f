// The dispatcher and DeliveryTracker with a real journal, among fake workers and consumers whose
// faults a random seed chooses.

#include "jobs/master/dispatcher.h"

#include <deque>
#include <filesystem>
#include <list>
#include <random>

#include "control/security/trust.h"
#include "control/sessions/session_table.h"
#include "jobs/consumer/delivery_tracker.h"
#include "tests/support/log_capture.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

TEST(Shuffle, IsAPermutationThatNeverChanges) {
  for (uint64_t tasks : {1, 2, 3, 255, 256, 257, 1025, 70'000}) {
    std::vector<bool> seen(tasks);
    for (uint64_t i = 0; i < tasks; ++i) seen.at(ShuffledIndex(i, tasks, tasks, 1)) = true;
    EXPECT_EQ(std::count(seen.begin(), seen.end(), true), tasks);
  }
  std::vector<uint64_t> order(6);
  for (uint64_t i = 0; i < order.size(); ++i) order[i] = ShuffledIndex(i, 1000, 7, 2);
  EXPECT_THAT(order, testing::ElementsAre(69, 99, 109, 79, 429, 603));
}

TEST(Shuffle, FavoursNoOrderOfAFewTasks) {
  std::map<std::pair<uint64_t, uint64_t>, int> counts;
  for (uint64_t epoch = 0; epoch < 6000; ++epoch) {
    ++counts[{ShuffledIndex(0, 3, 1, epoch), ShuffledIndex(1, 3, 1, epoch)}];
  }
  EXPECT_EQ(counts.size(), 6);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 120);
}

constexpr uint64_t kJob = 77;
constexpr uint64_t kTasks = 12;
constexpr uint64_t kElements = 4;  // Of each task.

struct FakeWorker {
  struct Run {
    v1::Assignment assignment;
    uint64_t next = 0;
    bool unwanted = false;  // It sends on, as a frozen worker does once it wakes.
  };

  v1::Caller caller;
  bool pulling = false;
  std::map<uint64_t, Run> runs = {};
  std::map<uint64_t, v1::AttemptReport> reports = {};
};

struct FakeConsumer {
  v1::Caller caller;
  bool attached = false;
  bool calling = false;
  bool leaving = false;
  bool ended = false;
  DeliveryTracker deliveries = {};
  std::deque<v1::ElementTag> inbox = {};
};

class Simulation : public testing::TestWithParam<int> {
 protected:
  struct Master {
    WorkerRegistry registry{1s, 5};
    SessionTable sessions{registry};
    std::unique_ptr<Journal> journal;
    Dispatcher dispatcher{registry};
  };

  ~Simulation() override {
    master_.reset();
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  bool OneIn(unsigned count) { return random_() % count == 0; }

  // As after kill -9: the previous master gets no chance to save anything.
  void StartMaster() {
    master_ = nullptr;
    master_ = std::make_unique<Master>();
    Transaction stored;
    master_->journal = Must(Journal::Open(folder_, stored));
    ASSERT_OK(master_->dispatcher.Restore(master_->journal.get(), stored.records, now_));
    for (FakeWorker& worker : workers_) Register(worker.caller), worker.pulling = false;
    for (auto& [id, consumer] : consumers_) Register(consumer.caller), consumer.calling = false;
  }

  void Register(const v1::Caller& caller) {
    v1::RegisterRequest request;
    request.set_protocol_version(kControlProtocolVersion);
    request.mutable_worker()->set_name(absl::StrCat("w/", caller.incarnation()));
    request.mutable_worker()->set_incarnation(caller.incarnation());
    request.mutable_worker()->add_devices("/device:CPU:0");
    request.set_key(caller.key());
    master_->registry.Register(request, {now_}, [](const auto& response) { EXPECT_OK(response); });
  }

  v1::Caller NewCaller() {
    v1::Caller caller;
    caller.set_incarnation(++last_id_);
    caller.set_key(std::string(kWorkerKeySize, 'k'));
    Register(caller);
    return caller;
  }

  void Submit() {
    v1::CreateDatasetRequest create;
    create.mutable_dataset()->set_name("d");
    create.mutable_dataset()->mutable_source()->set_op("npy");
    create.mutable_dataset()->set_tasks(kTasks);
    create.add_pages();
    for (uint64_t i = 0; i < kTasks; ++i) AppendTask({"file"}, *create.mutable_pages(0));
    ASSERT_OK(master_->dispatcher.Answer(create));
    v1::SubmitJobRequest submit;
    submit.set_id(kJob);
    v1::JobSpec& spec = *submit.mutable_spec();
    spec.set_name("j");
    spec.set_dataset("d");
    spec.set_epochs(2);
    spec.set_shuffle_seed(GetParam());
    spec.set_min_consumers(1);
    spec.set_tasks_per_worker(2);
    spec.set_stall_timeout_ms(1000);
    spec.set_lease_ms(1'000'000);
    ASSERT_OK(master_->dispatcher.Answer(submit));
  }

  void Pull(FakeWorker& worker) {
    v1::PullTasksRequest request;
    *request.mutable_caller() = worker.caller;
    request.set_room(100);
    for (const auto& [id, run] : worker.runs) {
      if (!run.unwanted) request.add_running(id);
    }
    for (const auto& [id, report] : worker.reports) request.add_ended(id);
    worker.pulling = true;
    master_->dispatcher.Serve(request, {now_}, [this, &worker](const auto& response) {
      worker.pulling = false;
      if (!response.ok() || OneIn(6)) return;
      for (uint64_t id : response->unwanted_attempts()) {
        if (worker.runs.contains(id)) worker.runs[id].unwanted = true;
      }
      for (const auto& handout : response->handouts()) {
        for (const v1::Assignment& each : handout.assignments()) {
          worker.runs[each.attempt()] = {each, each.first_element()};
        }
      }
    });
  }

  void Produce(FakeWorker& worker) {
    if (worker.runs.empty()) return;
    const auto entry =
        std::next(worker.runs.begin(), static_cast<int>(random_() % worker.runs.size()));
    const v1::Assignment& assignment = entry->second.assignment;
    v1::ElementTag tag;
    tag.set_turn(assignment.turn());
    tag.set_task(assignment.index());
    tag.set_epoch(assignment.epoch());
    tag.set_first_element(assignment.first_element());
    tag.set_index(entry->second.next++);
    if (tag.index() == kElements) tag.set_end_of_attempt(entry->first);
    if (!OneIn(40)) consumers_.at(assignment.consumer()).inbox.push_back(tag);
    const bool given_back = OneIn(30);
    if (tag.index() < kElements && !given_back) return;
    v1::AttemptReport& report = worker.reports[entry->first];
    report.set_job(kJob);
    report.set_turn(tag.turn());
    report.set_attempt(entry->first);
    report.set_outcome(given_back ? v1::AttemptReport::RETURNED : v1::AttemptReport::FINISHED);
    worker.runs.erase(entry);
  }

  void Report(FakeWorker& worker) {
    v1::ReportTasksRequest request;
    *request.mutable_caller() = worker.caller;
    for (const auto& [id, report] : worker.reports) *request.add_reports() = report;
    EXPECT_OK(master_->dispatcher.Answer(request));
    if (!OneIn(6)) worker.reports.clear();
  }

  void Take(FakeConsumer& consumer) {
    if (consumer.inbox.empty() || consumer.leaving) return;
    const v1::ElementTag tag = consumer.inbox.front();
    consumer.inbox.pop_front();
    if (consumer.deliveries.Classify(tag) != DeliveryTracker::Order::kNext) return;
    consumer.deliveries.Take(tag);
    if (tag.end_of_attempt() == 0) ++taken_[{tag.epoch(), tag.task(), tag.index()}];
  }

  void Call(uint64_t id, FakeConsumer& consumer) {
    v1::ConsumeJobRequest request;
    *request.mutable_caller() = consumer.caller;
    request.set_job(kJob);
    request.set_consumer(id);
    request.set_attached(consumer.attached);
    request.set_max_tasks(3);
    request.set_epochs(2);
    request.set_starving(consumer.inbox.empty());
    request.set_leaving(consumer.leaving);
    consumer.deliveries.AddTo(request);
    consumer.calling = true;
    master_->dispatcher.Serve(request, {now_}, [this, &consumer, request](const auto& response) {
      consumer.calling = false;
      if (OneIn(6)) return;
      consumer.ended = request.leaving() || Must(response).ended();
      if (request.leaving()) return;
      consumer.attached = true;
      consumer.deliveries.Confirm(request, response->first_open_turn());
    });
  }

  // Whether the job is still running.
  bool Step() {
    for (FakeWorker& worker : workers_) {
      if (!worker.pulling && !OneIn(3)) Pull(worker);
      while (!OneIn(2)) Produce(worker);
      if (OneIn(2)) Report(worker);
    }
    int consuming = 0;
    for (auto& [id, consumer] : consumers_) {
      if (consumer.ended) continue;
      ++consuming;
      while (!OneIn(3)) Take(consumer);
      consumer.leaving |= OneIn(50);
      if (!consumer.calling && !OneIn(4)) Call(id, consumer);
    }
    if (consuming < 2) {
      const v1::Caller caller = NewCaller();
      consumers_[caller.incarnation()] = {caller};
    }
    // Two deaths cannot fail a task.
    if (deaths_ < 2 && OneIn(20)) {
      ++deaths_;
      master_->registry.Unregister(workers_.front().caller);
      dead_.splice(dead_.end(), workers_, workers_.begin());
      workers_.push_back({NewCaller()});
    }
    if (OneIn(15)) StartMaster();
    master_->dispatcher.Dispatch(now_ += 200ms);
    v1::DescribeJobRequest request;
    request.set_name("j");
    progress_ = Must(master_->dispatcher.Answer(request)).status().progress();
    return progress_.state() == v1::JobProgress::RUNNING;
  }

  const LogCapture log_;
  const std::string folder_ = absl::StrCat(testing::TempDir(), "dispatcher-", getpid());
  std::mt19937 random_{static_cast<unsigned>(GetParam())};
  Instant now_ = Now();
  uint64_t last_id_ = 0;
  int deaths_ = 0;
  std::list<FakeWorker> workers_;
  std::list<FakeWorker> dead_;
  std::map<uint64_t, FakeConsumer> consumers_;
  std::unique_ptr<Master> master_;
  std::map<std::tuple<uint32_t, uint64_t, uint64_t>, int> taken_;
  v1::JobProgress progress_;
};

TEST_P(Simulation, EveryElementIsTakenExactlyOnce) {
  StartMaster();
  Submit();
  for (int i = 0; i < 3; ++i) workers_.push_back({NewCaller()});
  for (int step = 0; Step(); ++step) ASSERT_LT(step, 5000);
  EXPECT_EQ(progress_.state(), v1::JobProgress::SUCCEEDED) << progress_.error();
  EXPECT_EQ(progress_.elements(), 2 * kTasks * kElements);
  EXPECT_EQ(taken_.size(), 2 * kTasks * kElements);
  EXPECT_THAT(taken_, testing::Each(testing::Pair(testing::_, 1)));
}

INSTANTIATE_TEST_SUITE_P(Seeds, Simulation, testing::Range(0, 16));

}  // namespace
}  // namespace tensorferry
