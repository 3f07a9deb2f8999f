#include <sys/wait.h>

#include <array>
#include <csignal>
#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include <nlohmann/json.hpp>

#include "perf/common/process_group.h"
#include "perf/common/process_usage.h"
#include "perf/common/statistics.h"
#include "tests/soak/soak.h"

namespace tensorferry::soak {
namespace {

using namespace std::chrono_literals;
using Json = nlohmann::json;

// This worker is frozen and cut off like the others, but never killed, so that a leak adds up.
constexpr int kSurvivor = 0;
constexpr double kMaxGrowthMib = 16;
// A sample may catch a link that is still closing. A leak in one kind of fault would add twenty.
constexpr double kMaxAddedDescriptors = 4;

void Shell(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): the commands are our own.
  if (std::system(command.c_str()) != 0) throw std::runtime_error(command + " failed");
}

double Seconds(Nanos span) { return std::chrono::duration<double>(span).count(); }

// A link has as many as help at the moment. One that leaked stops counting when its peer is killed.
int CountOpenConnections(pid_t pid) {
  std::set<std::string> open;
  std::ifstream table(absl::StrCat("/proc/", pid, "/net/tcp"));
  for (std::string line; std::getline(table, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (fields.size() > 9 && fields[3] == "01") open.insert("socket:[" + fields[9] + "]");
  }
  int count = 0;
  std::error_code gone;
  for (const auto& each :
       std::filesystem::directory_iterator(absl::StrCat("/proc/", pid, "/fd"), gone))
    count += open.contains(std::filesystem::read_symlink(each, gone)) ? 1 : 0;
  return count;
}

// One process's descriptors and memory after each fault.
class UsageLog {
 public:
  void Sample(pid_t pid) {
    descriptors_.push_back(CountDescriptors(pid) - CountOpenConnections(pid));
    mib_.push_back(StatusMib(pid, "VmRSS:"));
  }

  // Prints the usage, and returns whether it stayed flat from the second quarter of the run to the
  // last.
  bool Report(const char* who) const {
    const auto median = [](const std::vector<double>& samples, int quarter) {
      return Median({samples.begin() + std::ssize(samples) * quarter / 4,
                     samples.begin() + std::ssize(samples) * (quarter + 1) / 4});
    };
    if (mib_.size() < 4) return true;
    absl::PrintF("  %s: descriptors %.0f -> %.0f, memory %.1f -> %.1f MiB\n", who,
                 median(descriptors_, 1), median(descriptors_, 3), median(mib_, 1),
                 median(mib_, 3));
    return median(descriptors_, 3) <= median(descriptors_, 1) + kMaxAddedDescriptors &&
           median(mib_, 3) <= median(mib_, 1) + kMaxGrowthMib;
  }

 private:
  std::vector<double> descriptors_;
  std::vector<double> mib_;
};

// Owns the master and worker processes, injects the faults and checks the recovery from each. It
// runs on the main thread, and throws if a check fails.
class FaultDriver {
 public:
  explicit FaultDriver(const Plan& plan) : plan_(plan), random_(plan.seed) {
    faults_ = {{"kill", &FaultDriver::Kill},
               {"kill again", &FaultDriver::KillWhileLinking},
               {"freeze", &FaultDriver::Freeze},
               {"cancel", &FaultDriver::Cancel},
               {"rejoin", &FaultDriver::Rejoin},
               {"shut down", &FaultDriver::ShutDown},
               {"freeze master", &FaultDriver::FreezeMaster}};
    if (has_hosts()) faults_["partition"] = &FaultDriver::Partition;
    if (!master_survives()) faults_["kill master"] = &FaultDriver::KillMaster;
    if (mkdtemp(state_dir_.data()) == nullptr) throw std::runtime_error("no temporary folder");
  }
  ~FaultDriver() {
    std::error_code ignored;
    std::filesystem::remove_all(state_dir_, ignored);
  }

  bool Run() {
    if (has_hosts()) MakeHosts();
    StartMaster();
    for (int i = 0; i < kWorkers; ++i) StartWorker(i);
    AwaitRecovery();
    std::string previous = "the start";
    for (int number = 1; number <= plan_.faults; ++number) {
      // In shuffled rounds, so that a short run has every kind.
      if (remaining_faults_.empty()) {
        for (const auto& [name, fault] : faults_) remaining_faults_.push_back(name);
        std::shuffle(remaining_faults_.begin(), remaining_faults_.end(), random_);
      }
      phase_ =
          absl::StrCat("fault ", number, " (", remaining_faults_.back(), ", after ", previous, ")");
      previous = remaining_faults_.back();
      SleepUpTo(30ms);
      (this->*faults_.at(remaining_faults_.back()))();
      remaining_faults_.pop_back();
      AwaitRecovery();
      survivor_usage_.Sample(workers_[kSurvivor]->pid());
      if (master_survives()) master_usage_.Sample(master_->pid());
    }
    phase_ = "stopping";
    for (int i = 0; i < kWorkers; ++i) StopWorker(i);
    return Report();
  }

  const std::string& phase() const { return phase_; }

 private:
  bool has_hosts() const { return plan_.network == "hosts"; }
  bool master_survives() const { return plan_.network == "tcp"; }

  // Randomizes the timing of faults.
  void SleepUpTo(Nanos longest) { std::this_thread::sleep_for(Nanos(random_() % longest.count())); }
  int AnyWorker() { return static_cast<int>(random_() % kWorkers); }
  int KillableWorker() { return 1 + static_cast<int>(random_() % (kWorkers - 1)); }

  // The faults.

  void Kill() {
    const int victim = KillableWorker();
    const Instant began = Now();
    KillWorker(victim);
    slowest_kill_ = std::max(slowest_kill_, AwaitReports(victim, began));
    AwaitTraffic(victim);
    StartWorker(victim);
  }

  void KillWhileLinking() {
    const int victim = KillableWorker();
    for (int epoch = 0; epoch < 2; ++epoch) {
      if (epoch > 0) SleepUpTo(20ms);
      KillWorker(victim);
      StartWorker(victim);
      Ask(victim, "report");
    }
  }

  void Freeze() {
    const int victim = AnyWorker();
    kill(workers_[victim]->pid(), SIGSTOP);
    HoldSilence(victim);
    kill(workers_[victim]->pid(), SIGCONT);
  }

  // Drops the worker's packets with its interface still up, so neither side gets an error.
  void Partition() {
    const int victim = AnyWorker();
    Shell(absl::StrCat("bridge link set dev port", victim, " state 0"));
    HoldSilence(victim);
    Shell(absl::StrCat("bridge link set dev port", victim, " state 3"));
  }

  // Waits until the silent worker is reported lost, or else for a random time that may be shorter.
  void HoldSilence(int victim) {
    const Instant began = Now();
    if (random_() % 2 == 0) return SleepUpTo(HeartbeatTimeout() * 5 / 4);
    slowest_silence_ = std::max(slowest_silence_, AwaitReports(victim, began));
    AwaitTraffic(victim);
  }

  void Cancel() { Ask(AnyWorker(), "cancel"); }
  void Rejoin() { Ask(AnyWorker(), "rejoin"); }

  void ShutDown() {
    const int victim = KillableWorker();
    StopWorker(victim);
    StartWorker(victim);
  }

  void FreezeMaster() {
    kill(master_->pid(), SIGSTOP);
    AwaitTraffic();
    SleepUpTo(HeartbeatTimeout() * 5 / 4);
    kill(master_->pid(), SIGCONT);
  }

  void KillMaster() {
    const bool amid_a_change = random_() % 2 == 0;
    if (amid_a_change) Rejoin();
    SleepUpTo(3ms);
    master_.reset();
    if (!amid_a_change) AwaitTraffic();
    if (random_() % 3 == 0) std::filesystem::remove_all(state_dir_);
    const int victim = random_() % 4 == 0 ? KillableWorker() : kSurvivor;
    if (victim != kSurvivor) KillWorker(victim);
    SleepUpTo(200ms);
    StartMaster();
    if (victim != kSurvivor) StartWorker(victim);
  }

  // Processes.

  static void MakeHosts() {
    // Its own /run keeps the namespaces' names from the rest of the machine.
    Shell(
        "mount -t tmpfs none /run && ip link add hub type bridge && ip link set hub up && "
        "ip address add 10.99.0.100/24 dev hub");
    for (int i = 0; i < kWorkers; ++i) {
      Shell(absl::StrFormat(
          "ip netns add host%1$d && ip link add port%1$d type veth peer name wire netns host%1$d "
          "&& "
          "ip link set port%1$d master hub up && ip -n host%1$d link set lo up && "
          "ip -n host%1$d address add 10.99.0.1%1$d/24 dev wire && ip -n host%1$d link set wire up",
          i));
    }
  }

  // The port is below those that the kernel hands out, so it stays free while the master is down.
  std::string master_address() const { return has_hosts() ? "10.99.0.100:7420" : "127.0.0.1:7420"; }

  void StartMaster() {
    master_ = StartChild("master", master_address(), state_dir_);
    if (!ReceiveLine(master_->socket(), After(kLongWait))) {
      throw std::runtime_error("the master did not start");
    }
  }

  void StartWorker(int index) {
    workers_[index] = StartChild(has_hosts() ? "host" : "worker", index, master_address(),
                                 has_hosts() ? "tcp" : plan_.network, random_());
  }

  void KillWorker(int index) {
    kill(workers_[index]->pid(), SIGKILL);
    const int status = workers_[index]->Wait();
    if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL) Fail(index, "had ended by itself");
  }

  void StopWorker(int index) {
    Ask(index, "shutdown");
    if (!AwaitInput(workers_[index]->socket(), After(kLongWait))) Fail(index, "does not stop");
    if (workers_[index]->Wait() != 0) Fail(index, "failed as it stopped");
  }

  [[noreturn]] static void Fail(int index, const std::string& what) {
    throw std::runtime_error(absl::StrCat(NameOfWorker(index), " ", what));
  }

  Json Ask(int index, const std::string& command) {
    SendLine(workers_[index]->socket(), command);
    const Instant deadline = After(kLongWait);
    const std::optional<std::string> line = ReceiveLine(workers_[index]->socket(), deadline);
    if (!line) Fail(index, Now() < deadline ? "has crashed" : "hangs");
    return Json::parse(*line);
  }

  // Checks.

  // How long after `began` the last of the others was told that `victim` is lost.
  Nanos AwaitReports(int victim, Instant began) {
    Instant last = began;
    for (int i = 0; i < kWorkers; ++i) {
      Json row;
      const auto reported = [&] {
        row = Ask(i, "report")[std::to_string(victim)];
        return row.contains("lost_at");
      };
      if (i == victim) continue;
      if (!Eventually(reported)) Fail(i, "was never told of the loss");
      const std::string loss = row["loss"];
      if (!absl::StrContains(loss, absl::StrCat("task:", victim))) Fail(i, "was told " + loss);
      const Instant lost_at(Nanos(row["lost_at"].get<int64_t>()));
      // A busy machine may have cut it off before, and this fault then measures nothing.
      unmeasured_ += lost_at < began ? 1 : 0;
      last = std::max(last, lost_at);
    }
    return last - began;
  }

  // Waits until messages of every size flow in every direction, but for those of `absent`.
  void AwaitTraffic(int absent = -1) {
    for (int i = 0; i < kWorkers; ++i) {
      if (i == absent) continue;
      const Json before = Ask(i, "report");
      Json now;
      const auto flows = [&] {
        now = Ask(i, "report");
        for (const auto& [peer, row] : before.items()) {
          if (peer == std::to_string(absent)) continue;
          for (size_t size = 0; size < row["received"].size(); ++size) {
            if (now[peer]["received"][size] < row["received"][size].get<int>() + 2) return false;
          }
        }
        return true;
      };
      if (!Eventually(flows)) Fail(i, "is stuck: " + before.dump() + " became " + now.dump());
    }
  }

  // Traffic alone proves too little: it goes on in a session that a new master does not know, and
  // a worker that is killed before it joins the next is rightly never reported.
  void AwaitFullSession() {
    Client client = Must(Client::Connect({master_address(), kLongWait}));
    absl::StatusOr<std::vector<std::string>> devices;
    const auto is_cpu = [](const std::string& device) { return absl::EndsWith(device, "CPU:0"); };
    const auto is_full = [&] {
      devices = client.ListDevices("soak");
      return devices.ok() && std::ranges::count_if(*devices, is_cpu) == kWorkers;
    };
    if (Eventually(is_full)) return;
    std::string reports;
    for (int i = 0; i < kWorkers; ++i) absl::StrAppend(&reports, "\n", Ask(i, "report").dump());
    throw std::runtime_error(absl::StrCat(
        "the workers do not all join again: the master says ",
        devices.ok() ? absl::StrJoin(*devices, ", ") : devices.status().ToString(), reports));
  }

  void AwaitRecovery() {
    AwaitFullSession();
    AwaitTraffic();
    for (int i = 0; i < kWorkers; ++i) last_reports_[i] = Ask(i, "check");
    if (AwaitInput(master_->socket(), Now())) throw std::runtime_error("the master has crashed");
  }

  bool Report() const {
    int64_t received = 0;
    for (const Json& row : last_reports_[kSurvivor]) {
      for (const Json& count : row["received"]) received += count.get<int64_t>();
    }
    absl::PrintF("%s, seed %d: %d faults survived; one worker checked %d messages\n", plan_.network,
                 plan_.seed, plan_.faults, received);
    absl::PrintF(
        "  slowest report: of a kill %.3f s, of a silence %.3f s (heartbeat timeout %g s)\n",
        Seconds(slowest_kill_), Seconds(slowest_silence_), Seconds(HeartbeatTimeout()));
    if (unmeasured_ > 0) absl::PrintF("  reports that came before their fault: %d\n", unmeasured_);
    bool met = unmeasured_ * 20 <= plan_.faults && slowest_kill_ < 1s &&
               slowest_silence_ < HeartbeatTimeout() + 1s;
    met &= survivor_usage_.Report("that worker");
    met &= master_usage_.Report("the master");
    if (plan_.enforces_targets) absl::PrintF("  targets %s\n", met ? "met" : "MISSED");
    return met || !plan_.enforces_targets;
  }

  const Plan plan_;
  std::mt19937_64 random_;
  std::map<std::string, void (FaultDriver::*)()> faults_;
  std::vector<std::string> remaining_faults_;
  std::string phase_ = "starting";
  std::string state_dir_ = std::filesystem::temp_directory_path() / "tensorferry-soak-XXXXXX";
  std::unique_ptr<ChildProcess> master_;
  std::array<std::unique_ptr<ChildProcess>, kWorkers> workers_;

  std::array<Json, kWorkers> last_reports_;
  int unmeasured_ = 0;
  Nanos slowest_kill_{};
  Nanos slowest_silence_{};
  UsageLog survivor_usage_;
  UsageLog master_usage_;
};

}  // namespace

int RunDriver(const Plan& plan) {
  FaultDriver driver(plan);
  try {
    return driver.Run() ? 0 : 1;
  } catch (const std::exception& error) {
    absl::FPrintF(stderr, "FAILED in %s, seed %d, at %s: %s\n", plan.network, plan.seed,
                  driver.phase(), error.what());
    return 1;
  }
}

}  // namespace tensorferry::soak
