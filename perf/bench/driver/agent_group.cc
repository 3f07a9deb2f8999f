#include "perf/bench/driver/agent_group.h"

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
#include "perf/bench/agent/agent.h"
#include "perf/common/process_group.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::bench {
namespace {

using namespace std::chrono_literals;

constexpr char kRankJob[] = "bench";
constexpr char kRanksSession[] = "tensorferry-bench";
constexpr char kDriverName[] = "bench-conductor/0";  // Ranks of other releases wait for this name.
constexpr Nanos kPollInterval = 5ms;

std::string RankName(int rank) { return WorkerName{kRankJob, 0, rank}.ToString(); }

// Requests are small, and a worker without a GPU starts sooner.
WorkerOptions ControlWorkerOptions(WorkerOptions options, std::string name) {
  options.name = std::move(name);
  options.gpu.devices.emplace();
  return options;
}

// The driver's worker and its session with the agents. Each agent has a node in the session's
// graph, and a call is a step that runs that node.
class BenchDriver : public AgentGroup {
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
    if (has_ranks_) StopRanks();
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
      if (missing.empty()) return AddAgents(names), absl::OkStatus();
      FERRY_RETURN_IF_ERROR(check());
      if (!wait_limit.Pause(kPollInterval))
        return absl::DeadlineExceededError("these ranks never came: " + ListNames(missing));
      if (Now() < remind) continue;
      remind = kNever;
      Log(LogLevel::kWarning, "still waiting for ", ListNames(missing));
    }
  }

  void AddAgents(const std::vector<std::string>& names) {
    for (const std::string& name : names) agents_.push_back({name});
    nodes_.resize(names.size());
    if (!AddNodes(0, names.size()).ok()) {  // One of them may have gone already.
      for (size_t agent = 0; agent < names.size(); ++agent)
        agents_[agent].lost = WithContext(names[agent] + " is gone", AddNodes(agent, agent + 1));
    }
    std::vector<std::future<void>> calls;
    calls.reserve(names.size());
    for (int agent = 0; agent < std::ssize(names); ++agent) {
      if (!agents_[agent].lost.ok()) continue;
      calls.push_back(std::async(std::launch::async, [this, agent] {
        const absl::StatusOr<nlohmann::json> answer = Call(agent, "", timeout_, cancel_);
        if (answer.ok()) agents_[agent].host_info = answer->get<HostInfo>();
      }));
    }
    for (std::future<void>& host_info : calls) host_info.get();
  }

  absl::StatusOr<nlohmann::json> Call(int agent, const std::string& request, absl::Duration timeout,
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

  // Waits briefly for the ranks to leave, because their master may be in this process.
  void StopRanks() {
    const WaitLimit wait_limit{Now() + 5s, cancel_};
    std::vector<std::string> waiting = session_.Members(kRankJob);
    for (const Agent& agent : agents_) {
      if (!agent.lost.ok()) std::erase(waiting, agent.name);
    }
    std::vector<Future<void>> sends;
    sends.reserve(waiting.size());
    for (const std::string& rank : waiting)
      sends.push_back(session_.Send("done", TensorGroup(), {.to = rank}));
    while (!waiting.empty() && wait_limit.Pause(kPollInterval)) {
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

// A token brings TLS, which slows small messages. So the children have one only if the user's own
// workers would, or if nothing else can keep other users out.
MasterOptions MasterOptionsLike(const WorkerOptions& user) {
  MasterOptions with_token = PrivateMasterOptions();
  MasterOptions without = with_token;
  without.credentials = {};
  const bool needs_token =
      HasCredentials(user) || user.encrypt.value_or(false) || !Master::Start(without).ok();
  return needs_token ? with_token : without;
}

// Starts the ranks and their master itself, and calls them through a BenchDriver.
class ChildAgents : public AgentGroup {
 public:
  ChildAgents(const WorkerOptions& options, int count)
      : master_options_(MasterOptionsLike(options)),
        options_(ControlWorkerOptions(PrivateWorkerOptions(master_options_.credentials.token),
                                      kDriverName)) {
    options_.timeout = options.timeout;
    options_.cancel = options.cancel;
    const HostInfo this_host = GetHostInfo("127.0.0.1");
    for (int rank = 0; rank < count; ++rank) agents_.push_back({RankName(rank), this_host});
  }

  absl::Status EnsureRunning() override {
    const auto is_lost = [](const Agent& agent) { return !agent.lost.ok(); };
    if (driver_ != nullptr && std::ranges::none_of(driver_->agents(), is_lost))
      return absl::OkStatus();
    driver_.reset();
    children_.clear();
    FERRY_ASSIGN_OR_RETURN(master_, Master::Start(master_options_));
    options_.master = master_.value().address();
    for (size_t rank = 0; rank < agents_.size(); ++rank) {
      FERRY_ASSIGN_OR_RETURN(
          auto child, ChildProcess::Start({kRankCommand, options_.master, absl::StrCat(rank)}));
      SendLine(child->socket(), options_.credentials.token);  // Other users can read arguments.
      children_.push_back(std::move(child));
    }
    FERRY_ASSIGN_OR_RETURN(auto driver, BenchDriver::Start(options_, kRanksSession, {}));
    FERRY_RETURN_IF_ERROR(driver->AwaitRanks(static_cast<int>(agents_.size()), [this] {
      absl::Status status;
      for (int rank = 0; rank < std::ssize(agents_); ++rank) status.Update(CheckAlive(rank, Now()));
      return status;
    }));
    driver_ = std::move(driver);
    return absl::OkStatus();
  }

  absl::StatusOr<nlohmann::json> Call(int agent, const std::string& request, absl::Duration timeout,
                                      const std::stop_token& cancel) override {
    absl::StatusOr<nlohmann::json> answer = driver_->Call(agent, request, timeout, cancel);
    if (!answer.ok() && !cancel.stop_requested())
      FERRY_RETURN_IF_ERROR(CheckAlive(agent, Now() + 1s));
    return answer;
  }

 private:
  absl::Status CheckAlive(int rank, Instant until) {
    if (!AwaitInput(children_[rank]->socket(), until)) return absl::OkStatus();
    const int status = children_[rank]->Wait();
    return Error(absl::StatusCode::kUnavailable, agents_[rank].name,
                 WIFSIGNALED(status) ? " was killed by signal " : " exited with status ",
                 WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
  }

  const MasterOptions master_options_;
  WorkerOptions options_;
  std::optional<Master> master_;
  ProcessGroup children_;
  std::unique_ptr<BenchDriver> driver_;
};

absl::StatusOr<std::vector<std::string>> ChooseWorkers(const WorkerOptions& options,
                                                       const std::vector<std::string>& filters) {
  FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect({options.master, options.timeout,
                                                         options.credentials, options.insecure}));
  FERRY_ASSIGN_OR_RETURN(const auto ops, client.ListOps({}, {.cancel = options.cancel}));
  std::set<WorkerName> with_agent;
  for (const OpInfo& op : ops) {
    for (size_t i = 0; op.name == kAgentOp && i < op.workers.size(); ++i) {
      FERRY_ASSIGN_OR_RETURN(WorkerName name, WorkerName::Parse(op.workers[i]));
      with_agent.insert(std::move(name));
    }
  }
  constexpr char kHint[] = "only a `tensorferry worker` without --no-bench can be measured";
  std::vector<std::string> chosen;
  for (const std::string& text : filters.empty() ? std::vector<std::string>{"/job:*"} : filters) {
    FERRY_ASSIGN_OR_RETURN(const DeviceName filter, DeviceName::Parse(text));
    bool matched = false;
    for (const WorkerName& name : with_agent) {
      if (!filter.Matches(DeviceName::Of(name, {}))) continue;
      matched = true;
      if (std::ranges::count(chosen, name.ToString()) == 0) chosen.push_back(name.ToString());
    }
    if (!matched && !filters.empty())
      return Error(absl::StatusCode::kNotFound, "no worker matches ", Quoted(text), "; ", kHint);
  }
  if (chosen.size() >= 2) return chosen;
  return Error(absl::StatusCode::kFailedPrecondition, "a benchmark needs two workers, and has ",
               chosen.size(), "; ", kHint);
}

}  // namespace

bool HasCredentials(const WorkerOptions& options) {
  const Credentials& given = options.credentials;
  const TlsOptions& tls = given.tls;
  return tls.mutual ||
         !(given.token + given.token_file + tls.ca + tls.cert + tls.key + tls.server_name).empty();
}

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

std::unique_ptr<AgentGroup> AgentGroup::OfChildren(const WorkerOptions& options, int count) {
  return std::make_unique<ChildAgents>(options, count);
}

absl::StatusOr<std::unique_ptr<AgentGroup>> AgentGroup::OfRanks(
    const WorkerOptions& options, int count, const std::function<absl::Status()>& check) {
  FERRY_ASSIGN_OR_RETURN(
      auto driver, BenchDriver::Start(ControlWorkerOptions(WithFreePorts(options), kDriverName),
                                      kRanksSession, {}));
  FERRY_RETURN_IF_ERROR(driver->AwaitRanks(count, check));
  return driver;
}

absl::StatusOr<std::unique_ptr<AgentGroup>> AgentGroup::OfWorkers(
    const WorkerOptions& options, const std::vector<std::string>& filters) {
  FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> names, ChooseWorkers(options, filters));
  const std::string run = absl::StrCat("bench-", absl::Hex(RandomId()));
  FERRY_ASSIGN_OR_RETURN(auto driver,
                         BenchDriver::Start(ControlWorkerOptions(options, run + "/0"), run, names));
  driver->AddAgents(names);
  return driver;
}

absl::Status ServeAsRank(WorkerOptions options, int rank) {
  const Op agent = AgentOp(options);
  options = ControlWorkerOptions(std::move(options), RankName(rank));
  options.ops = {agent};
  FERRY_ASSIGN_OR_RETURN(Worker worker, Worker::Start(options));
  const std::stop_callback stop(options.cancel, [&] { worker.Stop(); });
  FERRY_ASSIGN_OR_RETURN(Session session,
                         worker.Join(kRanksSession, {.wait_for = {{"bench-conductor", 1}}}));
  return session.Recv("done", {.source = kDriverName, .timeout = absl::InfiniteDuration()})
      .Wait()
      .status();
}

}  // namespace tensorferry::bench
