// A job's elements beside plain sends, and what tasks cost the dispatcher.

#include <filesystem>
#include <list>
#include <numeric>

#include "absl/strings/str_format.h"

#include "perf/scenarios/scenarios.h"

namespace tensorferry::scenarios {
namespace {

constexpr int64_t kElementWords = (4 << 20) / sizeof(int64_t);
constexpr int64_t kWordsInStamp = (16 << 10) / sizeof(int64_t);
constexpr int64_t kElementsInTask = 64;
constexpr int64_t kElementsInRound = 8 * kElementsInTask;
constexpr int kWorkers = 4;

// Each element differs from the last in every 16 KiB.
void Stamp(int64_t* words, int64_t number) {
  for (int64_t i = 0; i < kElementWords; i += kWordsInStamp) words[i] = number + i;
}

void CheckWords(const int64_t* words, int64_t number, int64_t step) {
  for (int64_t i = 0; i < kElementWords; i += step)
    CheckBytes(words[i] == i + (i % kWordsInStamp == 0 ? number : 0));
}

struct Words {
  Words() { std::iota(data, data + kElementWords, 0); }

  const StampedBuffer buffer = Checked(StampedBuffer::Allocate(kElementWords * sizeof(int64_t)));
  int64_t* const data = static_cast<int64_t*>(buffer.view().data);
  const TensorView view{data, {kElementWords}};
};

// A master with a journal on the disk that holds this program.
struct JournalledMaster : MasterProcess {
  JournalledMaster() : MasterProcess(Folder()) {}
  ~JournalledMaster() {
    process.reset();
    std::error_code ignored;
    std::filesystem::remove_all(Folder(), ignored);
  }

  static std::string Folder() {
    std::error_code ignored;
    return absl::StrCat(std::filesystem::canonical("/proc/self/exe", ignored).string(), "-state-",
                        getpid());
  }
};

// Each task is one number, and so costs little besides its dispatch.
std::list<Member> StartCounters(const std::string& master, std::atomic<int64_t>& sum) {
  const std::vector<Op> ops = {{.name = "index",
                                .source =
                                    [](SourceContext& context) {
                                      const int64_t index = context.task_index();
                                      return context.Emit(TensorView(&index, {}));
                                    }},
                               {.name = "add_up", .sink = [&sum](SinkContext& context) {
                                  const auto element = context.Next();
                                  if (element.ok()) sum += *element->value().tensor.data<int64_t>();
                                  return element.status();
                                }}};
  std::list<Member> workers;
  for (int i = 0; i < kWorkers; ++i)
    workers.emplace_back(absl::StrCat("data/", i), master, "auto", WithOps(ops));
  return workers;
}

// Returns tasks per second.
double RunCounting(JournalledMaster& master, int64_t tasks, bool has_consumers) {
  std::atomic<int64_t> sum = 0;
  const std::list<Member> workers = StartCounters(master.address, sum);
  Member trainer("trainer/0", master.address, "auto");
  Dataset dataset{.source = "index"};
  for (int64_t i = 0; i < tasks; ++i) {
    dataset.tasks.push_back({absl::StrFormat("/data/corpus/train/shard-%07d.safetensors", i)});
  }
  Check(master.client.CreateDataset("shards", dataset));
  JobOptions job{.name = "count", .shuffle_seed = 1, .tasks_per_worker = 16};
  if (!has_consumers) job.output = {"sums", "/data/corpus/sums", "add_up"};

  const Instant start = Now();
  Check(master.client.SubmitJob("shards", job).status());
  if (has_consumers) {
    Consumer consumer = Checked(trainer.worker.Consume("count", {.max_tasks = 128}));
    while (const auto element = Checked(consumer.Next())) sum += *element->tensor.data<int64_t>();
  }
  Check(master.client.WaitJob("count").status());
  if (sum != tasks * (tasks - 1) / 2) throw std::runtime_error("tasks were lost or repeated");
  return static_cast<double>(tasks) / SecondsSince(start);
}

}  // namespace

void ServeElements(const std::string& master, const std::string& transport) {
  const std::array<Words, 2> buffers;
  const auto source = [&words = buffers[0]](SourceContext& context) {
    absl::Status status;
    for (int64_t i = context.task().start; i < context.task().stop && status.ok(); ++i) {
      Stamp(words.data, i);
      status = context.Emit(words.view);
    }
    return status;
  };
  Member data("data/0", master, transport, WithOps({{.name = "stamped", .source = source}}));
  while (ReceiveLine(STDIN_FILENO)) {
    std::array<std::optional<Future<void>>, 2> sends;
    for (int64_t i = 0; i < kElementsInRound; ++i) {
      if (sends[i % 2]) Check(sends[i % 2]->Wait());
      Stamp(buffers[i % 2].data, i);
      sends[i % 2] = data.session.Send("plain", buffers[i % 2].view, {.to = "trainer/0"});
    }
    for (const auto& send : sends) Check(send->Wait());
  }
}

ResultRow MeasureElements(const std::string& transport) {
  JournalledMaster master;
  const auto child = StartChild("serve-elements", master.address, transport);
  Member trainer("trainer/0", master.address, transport);
  Check(trainer.session.PathTo("data/0").status());
  Dataset dataset{.source = "stamped"};
  for (int64_t i = 0; i < kElementsInRound; i += kElementsInTask) {
    dataset.tasks.push_back({"", i, i + kElementsInTask});
  }
  Check(master.client.CreateDataset("stamped", dataset));

  // From submitting the job to its end.
  const auto consume = [&](int64_t checked_step) {
    const Instant start = Now();
    const std::string job = Checked(master.client.SubmitJob("stamped")).name;
    Consumer consumer = Checked(trainer.worker.Consume(job));
    int64_t count = 0;
    while (const auto element = Checked(consumer.Next())) {
      CheckWords(element->tensor.data<int64_t>(), count++, checked_step);
    }
    if (count != kElementsInRound) throw std::runtime_error("elements were lost");
    return SecondsSince(start);
  };
  const std::array<Words, 2> buffers;
  const auto receive = [&] {
    const Instant start = Now();
    SendLine(child->socket(), "send");
    std::array<Future<Message>, 2> receives;
    for (int64_t i = 0; i < kElementsInRound + 2; ++i) {
      const Words& words = buffers[i % 2];
      if (i >= 2)
        Check(receives[i % 2].Wait().status()), CheckWords(words.data, i - 2, kWordsInStamp);
      if (i < kElementsInRound)
        receives[i % 2] = trainer.session.Recv("plain", words.view, {.source = "data/0"});
    }
    return SecondsSince(start);
  };
  consume(1);
  std::vector<Round> seconds;
  for (int round = 0; round < kRounds; ++round) {
    const double ours = consume(kWordsInStamp);
    seconds.emplace_back(ours, receive());
  }
  return BandwidthFigures(kElementsInRound * kElementWords * sizeof(int64_t), seconds);
}

ResultRow MeasureDispatch(bool has_consumers) {
  JournalledMaster master;
  return {{"tasks_per_s", RunCounting(master, 20'000, has_consumers)}};
}

// A batch job, because finishing one needs a second list as long as its list of tasks.
ResultRow MeasureLargeJob() {
  JournalledMaster master;
  const double rate = RunCounting(master, 1'000'000, /*has_consumers=*/false);
  return {{"master_mib", StatusMib(master.process->pid(), "VmHWM:")}, {"tasks_per_s", rate}};
}

}  // namespace tensorferry::scenarios
