#include "perf/bench/fleet.h"

#include <sys/wait.h>

#include <algorithm>
#include <future>

#include "absl/strings/escaping.h"

#include "base/config/settings.h"
#include "base/device_name.h"
#include "base/log.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "perf/bench/agent.h"
#include "perf/common/helpers.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::bench {
namespace {

using namespace std::chrono_literals;

constexpr char kRankJob[] = "bench";
constexpr char kRanksSession[] = "tensorferry-bench";
constexpr char kRanksConductor[] = "bench-conductor/0";
constexpr Nanos kLookAgain = 5ms;

std::string RankName(int rank) { return WorkerName{kRankJob, 0, rank}.ToString(); }

// Requests are small, and a worker without a GPU starts sooner.
WorkerOptions ForRequests(WorkerOptions options, std::string name) {
  options.name = std::move(name);
  options.gpu.devices.emplace();
  return options;
}

// A session with the agents, in whose graph each has a node that runs its op.
class BenchDriver : public Fleet {
 public:
  static absl::StatusOr<std::unique_ptr<BenchDriver>> Start(
      const WorkerOptions& options, const std::string& session,
      const std::vector<std::string>& filters) {
    FERRY_ASSIGN_OR_RETURN(Worker worker, Worker::Start(options));
    FERRY_ASSIGN_OR_RETURN(Session joined, worker.Join(session, {.create = {.filters = filters},
                                                                 .cancel = options.cancel}));
    return std::make_unique<BenchDriver>(options, std::move(worker), std::move(joined));
  }

  BenchDriver(const WorkerOptions& options, Worker worker, Session session)
      : timeout_(options.timeout),
        cancel_(options.cancel),
        worker_(std::move(worker)),
        session_(std::move(session)) {}

  ~BenchDriver() override {
    if (has_ranks_) DismissRanks();
    session_.Close({.timeout = absl::Seconds(2)}).IgnoreError();
  }

  absl::Status AwaitRanks(int count, const std::function<absl::Status()>& check) {
    has_ranks_ = true;
    const WaitLimit wait_limit{After(timeout_), cancel_};
    std::vector<std::string> names(count);
    for (int rank = 0; rank < count; ++rank) names[rank] = RankName(rank);
    for (Instant remind = Now() + 10s;;) {
      std::vector<std::string> missing = names;
      for (const std::string& member : session_.Members(kRankJob)) std::erase(missing, member);
      if (missing.empty()) return Enrol(names), absl::OkStatus();
      FERRY_RETURN_IF_ERROR(check());
      if (!wait_limit.Pause(kLookAgain))
        return absl::DeadlineExceededError("these ranks never came: " + ListNames(missing));
      if (Now() < remind) continue;
      remind = kNever;
      Log(LogLevel::kWarning, "still waiting for ", ListNames(missing));
    }
  }

  void Enrol(const std::vector<std::string>& names) {
    for (const std::string& name : names) agents_.push_back({name});
    nodes_.resize(names.size());
    if (!AddNodes(0, names.size()).ok()) {  // One of them may have gone already.
      for (size_t agent = 0; agent < names.size(); ++agent)
        agents_[agent].lost = WithContext(names[agent] + " is gone", AddNodes(agent, agent + 1));
    }
    std::vector<std::future<void>> surveys;
    surveys.reserve(names.size());
    for (int agent = 0; agent < std::ssize(names); ++agent) {
      if (!agents_[agent].lost.ok()) continue;
      surveys.push_back(std::async(std::launch::async, [this, agent] {
        const absl::StatusOr<nlohmann::json> answer = Ask(agent, "", timeout_, cancel_);
        if (answer.ok()) agents_[agent].survey = answer->get<Survey>();
      }));
    }
    for (std::future<void>& survey : surveys) survey.get();
  }

  absl::StatusOr<nlohmann::json> Ask(int agent, const std::string& request, absl::Duration timeout,
                                     const std::stop_token& cancel) override {
    const auto& [feed, fetch] = nodes_[agent];
    const TensorView text(request.data(), DType::kUInt8, {std::ssize(request)});
    const absl::StatusOr<Fetches> fetched =
        session_.Run({{feed, text}}, {fetch}, {}, {.timeout = timeout}, cancel);
    if (!fetched.ok()) {
      absl::Status status = WithContext(agents_[agent].name + " does not answer", fetched.status());
      if (!cancel.stop_requested()) agents_[agent].lost = status;
      return status;
    }
    const Tensor& answer = fetched->front();
    return nlohmann::json::parse(std::string_view(answer.data<char>(), answer.view().byte_size()));
  }

 private:
  absl::Status AddNodes(size_t first, size_t last) {
    Graph graph;
    for (size_t agent = first; agent < last; ++agent) {
      const NodeOptions there{.device = agents_[agent].name};
      const std::string request = graph.Placeholder(DType::kUInt8, {}, there);
      nodes_[agent] = {request, graph.Node(kAgentOp, {request}, {}, there)};
    }
    return session_.Extend(graph, {.cancel = cancel_}).status();
  }

  // The master may be in this process, so they get a moment to leave it.
  void DismissRanks() {
    const WaitLimit wait_limit{Now() + 5s, cancel_};
    std::vector<std::string> waiting = session_.Members(kRankJob);
    for (const Agent& agent : agents_) {
      if (!agent.lost.ok()) std::erase(waiting, agent.name);
    }
    std::vector<Future<void>> notes;
    notes.reserve(waiting.size());
    for (const std::string& rank : waiting)
      notes.push_back(session_.Send("done", TensorGroup(), {.to = rank}));
    while (!waiting.empty() && wait_limit.Pause(kLookAgain)) {
      const std::vector<std::string> members = session_.Members(kRankJob);
      std::erase_if(waiting, [&](const std::string& rank) {
        return std::find(members.begin(), members.end(), rank) == members.end();
      });
    }
  }

  const absl::Duration timeout_;
  const std::stop_token cancel_;
  Worker worker_;
  Session session_;
  bool has_ranks_ = false;
  std::vector<std::pair<std::string, std::string>> nodes_;  // Each agent's feed and fetch.
};

class Children : public Fleet {
 public:
  Children(const WorkerOptions& options, int count)
      : options_(
            ForRequests(PrivateWorkerOptions(master_options_.credentials.token), kRanksConductor)) {
    options_.timeout = options.timeout;
    options_.cancel = options.cancel;
    const Survey this_host = TakeSurvey("127.0.0.1");
    for (int rank = 0; rank < count; ++rank) agents_.push_back({RankName(rank), this_host});
  }

  absl::Status Muster() override {
    const auto is_lost = [](const Agent& agent) { return !agent.lost.ok(); };
    if (conductor_ != nullptr && std::ranges::none_of(conductor_->agents(), is_lost))
      return absl::OkStatus();
    conductor_.reset();
    children_.clear();
    FERRY_ASSIGN_OR_RETURN(master_, Master::Start(master_options_));
    options_.master = master_.value().address();
    for (size_t rank = 0; rank < agents_.size(); ++rank) {
      FERRY_ASSIGN_OR_RETURN(
          std::unique_ptr<ChildProcess> child,
          ChildProcess::Start({kRankCommand, options_.master, absl::StrCat(rank)}));
      SendLine(child->socket(), options_.credentials.token);  // Other users can read arguments.
      children_.push_back(std::move(child));
    }
    FERRY_ASSIGN_OR_RETURN(auto conductor, BenchDriver::Start(options_, kRanksSession, {}));
    FERRY_RETURN_IF_ERROR(conductor->AwaitRanks(static_cast<int>(agents_.size()), [this] {
      absl::Status status;
      for (int rank = 0; rank < std::ssize(agents_); ++rank) status.Update(CheckRuns(rank, Now()));
      return status;
    }));
    conductor_ = std::move(conductor);
    return absl::OkStatus();
  }

  absl::StatusOr<nlohmann::json> Ask(int agent, const std::string& request, absl::Duration timeout,
                                     const std::stop_token& cancel) override {
    absl::StatusOr<nlohmann::json> answer = conductor_->Ask(agent, request, timeout, cancel);
    if (!answer.ok() && !cancel.stop_requested())
      FERRY_RETURN_IF_ERROR(CheckRuns(agent, Now() + 1s));
    return answer;
  }

 private:
  absl::Status CheckRuns(int rank, Instant until) {
    if (!AwaitInput(children_[rank]->socket(), until)) return absl::OkStatus();
    const int status = children_[rank]->Wait();
    return Error(absl::StatusCode::kUnavailable, agents_[rank].name,
                 WIFSIGNALED(status) ? " was killed by signal " : " exited with status ",
                 WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
  }

  const MasterOptions master_options_ = PrivateMasterOptions();
  WorkerOptions options_;
  std::optional<Master> master_;
  Helpers children_;
  std::unique_ptr<BenchDriver> conductor_;
};

absl::StatusOr<std::vector<std::string>> ChooseWorkers(const WorkerOptions& options,
                                                       const std::vector<std::string>& filters) {
  FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect({options.master, options.timeout,
                                                         options.credentials, options.insecure}));
  FERRY_ASSIGN_OR_RETURN(const auto ops, client.ListOps({}, {.cancel = options.cancel}));
  std::set<WorkerName> able;
  for (const OpInfo& op : ops) {
    for (size_t i = 0; op.name == kAgentOp && i < op.workers.size(); ++i) {
      FERRY_ASSIGN_OR_RETURN(WorkerName name, WorkerName::Parse(op.workers[i]));
      able.insert(std::move(name));
    }
  }
  constexpr char kWhich[] = "only a `tensorferry worker` without --no-bench can be measured";
  std::vector<std::string> chosen;
  for (const std::string& text : filters.empty() ? std::vector<std::string>{"/job:*"} : filters) {
    FERRY_ASSIGN_OR_RETURN(const DeviceName filter, DeviceName::Parse(text));
    bool matched = false;
    for (const WorkerName& name : able) {
      if (!filter.Matches(DeviceName::Of(name, {}))) continue;
      matched = true;
      if (std::ranges::count(chosen, name.ToString()) == 0) chosen.push_back(name.ToString());
    }
    if (!matched && !filters.empty())
      return Error(absl::StatusCode::kNotFound, "no worker matches ", Quoted(text), "; ", kWhich);
  }
  if (chosen.size() >= 2) return chosen;
  return Error(absl::StatusCode::kFailedPrecondition, "a benchmark needs two workers, and has ",
               chosen.size(), "; ", kWhich);
}

}  // namespace

MasterOptions PrivateMasterOptions() {
  MasterOptions options = BuiltIn<MasterOptions>();
  options.listen = "127.0.0.1:0";
  options.credentials = {.token = absl::BytesToHexString(RandomBytes(16))};
  return options;
}

WorkerOptions PrivateWorkerOptions(std::string token) {
  WorkerOptions options = BuiltIn<WorkerOptions>();
  options.credentials = {.token = std::move(token)};
  return options;
}

std::unique_ptr<Fleet> Fleet::OfChildren(const WorkerOptions& options, int count) {
  return std::make_unique<Children>(options, count);
}

absl::StatusOr<std::unique_ptr<Fleet>> Fleet::OfRanks(const WorkerOptions& options, int count,
                                                      const std::function<absl::Status()>& check) {
  FERRY_ASSIGN_OR_RETURN(
      auto conductor,
      BenchDriver::Start(ForRequests(OnOtherPorts(options), kRanksConductor), kRanksSession, {}));
  FERRY_RETURN_IF_ERROR(conductor->AwaitRanks(count, check));
  return conductor;
}

absl::StatusOr<std::unique_ptr<Fleet>> Fleet::OfWorkers(const WorkerOptions& options,
                                                        const std::vector<std::string>& filters) {
  FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> names, ChooseWorkers(options, filters));
  const std::string run = absl::StrCat("bench-", absl::Hex(RandomId()));
  FERRY_ASSIGN_OR_RETURN(auto conductor,
                         BenchDriver::Start(ForRequests(options, run + "/0"), run, names));
  conductor->Enrol(names);
  return conductor;
}

absl::Status ServeAsRank(WorkerOptions options, int rank) {
  const Op agent = AgentOp(options);
  options = ForRequests(std::move(options), RankName(rank));
  options.ops = {agent};
  FERRY_ASSIGN_OR_RETURN(Worker worker, Worker::Start(options));
  const std::stop_callback stop(options.cancel, [&] { worker.Stop(); });
  FERRY_ASSIGN_OR_RETURN(Session session,
                         worker.Join(kRanksSession, {.wait_for = {{"bench-conductor", 1}}}));
  return session.Recv("done", {.source = kRanksConductor, .timeout = absl::InfiniteDuration()})
      .Wait()
      .status();
}

}  // namespace tensorferry::bench
