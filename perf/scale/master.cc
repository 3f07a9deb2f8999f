// One master under thousands of workers' control planes.

#include <atomic>
#include <future>
#include <list>

#include "absl/strings/str_format.h"

#include "base/mutex.h"
#include "control/worker/heartbeat_client.h"
#include "control/worker/worker_server.h"
#include "perf/scale/scale.h"
#include "runtime/session/membership.h"

namespace tensorferry::scale {
namespace {

using namespace std::chrono_literals;

constexpr int kPerProcess = 100;
constexpr int kSessionSize = 1000;  // The job "first" has these, and "rest" the others.
constexpr Nanos kSteadyTime = 15s;  // Three heartbeat timeouts.
constexpr int kCreations = 5;

// A worker without a data plane. It has its own connection, thread and view of its sessions.
class ControlPlane : private HeartbeatClient::Listener {
 public:
  ControlPlane(const HostPort& master, const v1::Worker& self)
      : master_(master, Trust()), heartbeats_(master_, self, RandomBytes(kWorkerKeySize), *this) {
    Check(heartbeats_.Start({Now() + 1min}));
  }

  int deaths() const { return deaths_; }

  void JoinAndAwait(int members) {
    const WaitLimit wait_limit{Now() + 2min};
    const uint64_t id = Checked(heartbeats_.Join("joined", {}, wait_limit));
    const auto all_joined = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return sessions_[id].DescribeShortfall({{"first", members}}).empty();
    };
    const MutexLock lock(mutex_);
    if (!changed_.WaitUntil(mutex_, wait_limit.deadline, all_joined))
      throw std::runtime_error("not all have joined");
  }

 private:
  absl::Status OnSessionUpdate(const v1::MemberNews& news) override {
    const MutexLock lock(mutex_);
    news.has_session() ? void(sessions_[news.member_id()].Apply(news.session()))
                       : void(sessions_.erase(news.member_id()));
    changed_.NotifyAll();
    return absl::OkStatus();
  }
  void OnForgotten(const absl::Status&) override { ++deaths_; }
  void OnRegistered(Nanos) override {}
  void OnReset(const v1::ResourceReset&) override {}
  void OnDismissed(const absl::Status&) override {}

  std::atomic<int> deaths_ = 0;
  Mutex mutex_;
  CondVar changed_;
  std::map<uint64_t, Membership> sessions_ ABSL_GUARDED_BY(mutex_);
  MasterClient master_;
  HeartbeatClient heartbeats_;
};

double CpuSeconds(pid_t pid) {
  clockid_t clock = 0;
  timespec used{};
  if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) != 0) {
    throw std::runtime_error("the master is gone");
  }
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(used));
}

// The median time to create a session.
double SecondsToCreate(Client& client, const std::vector<std::string>& filters, size_t members) {
  std::vector<double> times;
  for (int i = 0; i < kCreations; ++i) {
    const Instant start = Now();
    const SessionInfo session = Checked(client.CreateSession("s", {.filters = filters}));
    times.push_back(SecondsSince(start));
    if (session.members.size() != members) throw std::runtime_error("workers are missing");
    Check(client.CloseSession("s"));
  }
  return Median(times);
}

}  // namespace

void ServeHeartbeats(const std::string& master, int first, int count) {
  WorkerServer port({"127.0.0.1", 0}, Trust());  // For the master's probes.
  Check(port.Start({}));
  std::list<ControlPlane> workers;
  for (int task = first; task < first + count; ++task) {
    v1::Worker self;
    self.set_name(absl::StrCat(task < kSessionSize ? "first/" : "rest/", task));
    self.set_incarnation(RandomId());
    self.set_address(port.address().ToString());
    self.add_devices("/device:CPU:0");
    workers.emplace_back(Checked(MasterClient::ParseAddress(master)), self);
  }
  ServeCommands([&](const std::string& command) {
    std::vector<std::future<void>> joins;
    for (ControlPlane& worker : workers) {
      if (command != "join" || first >= kSessionSize) break;
      joins.push_back(std::async(std::launch::async, [&] { worker.JoinAndAwait(kSessionSize); }));
    }
    for (std::future<void>& join : joins) join.get();
    int deaths = 0;
    for (const ControlPlane& worker : workers) deaths += worker.deaths();
    return deaths;
  });
}

ResultRow MeasureMaster() {
  ProcessGroup children;
  MasterProcess master;
  const pid_t pid = master.process->pid();
  const double idle_mib = StatusMib(pid, "VmRSS:");

  absl::FPrintF(stderr, "%8s %14s %14s %18s %13s\n", "workers", "master's CPU", "added memory",
                "create over all", "false deaths");
  std::vector<std::array<double, 3>> costs;  // CPU, memory and creation time, per worker.
  for (int workers : {200, 500, 1000, 2000}) {
    for (auto first = std::ssize(children) * kPerProcess; first < workers; first += kPerProcess)
      children.push_back(StartChild("serve-heartbeats", master.address, first, kPerProcess));
    AskAll(children, "deaths");
    const Instant start = Now();
    const double cpu_before = CpuSeconds(pid);
    std::this_thread::sleep_for(kSteadyTime);
    const double load = (CpuSeconds(pid) - cpu_before) / SecondsSince(start);
    const double create = SecondsToCreate(master.client, {}, workers);
    const double mib = StatusMib(pid, "VmRSS:") - idle_mib;
    absl::FPrintF(stderr, "%8d %13.1f%% %10.1f MiB %16.3f s %13d\n", workers, 100 * load, mib,
                  create, AskAll(children, "deaths"));
    costs.push_back({load / workers, mib / workers, create / workers});
  }
  std::array<double, 3> growth{};
  for (size_t i = 0; i < growth.size(); ++i) growth[i] = costs.back()[i] / costs.front()[i];
  absl::FPrintF(stderr,
                "Cost for each worker, 2000 against 200: CPU %.2fx, memory %.2fx, create %.2fx "
                "(target: under 2x)\n",
                growth[0], growth[1], growth[2]);

  const double create = SecondsToCreate(master.client, {"/job:first"}, kSessionSize);
  absl::FPrintF(stderr, "Create over 1000 of the 2000: %.3f s (target: under 2 s)\n", create);
  const Instant start = Now();
  const int deaths = AskAll(children, "join");
  const double join = SecondsSince(start);
  absl::FPrintF(stderr, "1000 join at once, until each knows all: %.3f s\n", join);
  absl::FPrintF(stderr, "False deaths in all: %d\n", deaths);
  const bool met = deaths == 0 && create < 2 && std::ranges::max(growth) < 2;
  return {{"create_seconds", create}, {"join_seconds", join}, {"targets_met", met}};
}

}  // namespace tensorferry::scale
