// The `tensorferry` command: its arguments, signals and exit status.

#include <pthread.h>

#include <csignal>
#include <functional>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include <CLI/CLI.hpp>

#include "base/device_name.h"
#include "base/network.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"

namespace tensorferry {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

// The first SIGINT or SIGTERM asks the command to stop; a second ends it at once.
// Call it before any thread starts.
std::stop_token WatchForInterrupt() {
  std::signal(SIGXFSZ, SIG_IGN);  // A write then fails with a cause that we can name.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  const std::stop_source interrupt;
  std::thread([signals, interrupt] {
    int signal = 0;
    sigwait(&signals, &signal);
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    interrupt.request_stop();
    while (true) pause();
  }).detach();
  return interrupt.get_token();
}

absl::StatusOr<absl::Duration> ParseSeconds(const std::string& text) {
  double seconds = 0;
  absl::Duration span;
  if (absl::SimpleAtod(text, &seconds)) {
    span = seconds > 0 ? absl::Seconds(seconds) : absl::ZeroDuration();
  } else {
    absl::ParseDuration(text, &span);
  }
  if (span > absl::ZeroDuration()) return span;
  return Invalid(Quoted(text), " is not a time above zero, such as 30, 0.5, 2m or inf");
}

// Accepts what `parse` does, and keeps it as written.
template <typename Parse>
auto AsWritten(Parse parse) {
  return [parse](const std::string& text) -> absl::StatusOr<std::string> {
    FERRY_RETURN_IF_ERROR(parse(text).status());
    return text;
  };
}

template <typename Item, typename Parse>
auto ListOf(Parse parse) {
  return [parse](const std::string& text) -> absl::StatusOr<std::vector<Item>> {
    std::vector<Item> items;
    for (absl::string_view part : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
      FERRY_ASSIGN_OR_RETURN(items.emplace_back(), parse(Std(absl::StripAsciiWhitespace(part))));
    }
    if (items.empty()) return Invalid("the list is empty");
    return items;
  };
}

absl::StatusOr<std::string> AnyText(const std::string& text) { return text; }

absl::StatusOr<HostPort> ParseAddress(const std::string& text) { return HostPort::Parse(text, 0); }

absl::StatusOr<WorkerName> ParsePeer(const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
  return name.worker();
}

absl::StatusOr<DeviceId> ParseDevice(const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
  FERRY_ASSIGN_OR_RETURN(const std::optional<DeviceId> device, name.device());
  if (device) return *device;
  return Invalid(Quoted(text), " is not a device, such as cpu or cuda:0");
}

auto NumberIn(int least, int most) {
  return [least, most](const std::string& text) -> absl::StatusOr<int> {
    int number = 0;
    if (absl::SimpleAtoi(text, &number) && number >= least && number <= most) return number;
    return Invalid(Quoted(text), " is not a whole number from ", least, " to ", most);
  };
}

absl::StatusOr<std::string> ParseOp(std::string_view text) {
  std::string op = absl::AsciiStrToLower(Absl(text));
  if (op == "send" || op == "pingpong") return op;
  return Invalid(Quoted(text), " is not an operation; choose send or pingpong");
}

absl::StatusOr<std::vector<int>> ParseGpus(const std::string& text) {
  if (absl::AsciiStrToLower(text) == "none") return std::vector<int>();
  return ListOf<int>([](std::string_view item) { return NumberIn(0, 1023)(std::string(item)); })(
      text);
}

// Builds one subcommand. Every flag can also be given as its TENSORFERRY_* variable.
class Command {
 public:
  explicit Command(CLI::App* app) : app_(app) {
    // Only once it is chosen: CLI11 would also read the variables of the other subcommands, which
    // would then override this one's flags.
    app->preparse_callback([app](size_t /*arguments*/) {
      for (CLI::Option* option : app->get_options()) {
        if (!option->nonpositional() || option == app->get_help_ptr()) continue;
        const std::string flag = absl::StrReplaceAll(option->get_lnames().front(), {{"-", "_"}});
        option->envname("TENSORFERRY_" + absl::AsciiStrToUpper(flag));
      }
    });
  }

  template <typename T, typename Parse>
  CLI::Option* Option(const std::string& flag, const char* value_name, T& target, Parse parse,
                      const std::string& help) {
    const auto store = [flag, &target, parse](const std::string& text) {
      auto value = parse(text);
      if (!value.ok()) throw CLI::ValidationError(flag, std::string(value.status().message()));
      target = *std::move(value);
    };
    return app_->add_option_function<std::string>(flag, store, help)->type_name(value_name);
  }

  void Switch(const std::string& flag, bool& target, const std::string& help) {
    app_->add_flag(flag, target, help);
  }

  CLI::App* operator->() const { return app_; }

 private:
  CLI::App* app_;
};

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.set_version_flag("--version", "tensorferry " TENSORFERRY_VERSION);
    AddMaster();
    AddWorker();
    AddFileTransfer("send", "Send a .safetensors or .npy file to a waiting `recv`", "--to",
                    SendFile);
    AddFileTransfer("recv", "Receive a file from `send`", "--from", ReceiveFile);
    AddStatus();
    AddDoctor();
    AddBench();
  }

  int Run(int argc, char** argv, const std::stop_token& interrupt) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kWrongUsage;
    }
    worker_.cancel = interrupt;
    Console console(json_, interrupt);
    const absl::Status status = action_(console);
    if (status.ok()) return 0;
    console.ReportError(interrupt.stop_requested() ? absl::CancelledError("interrupted") : status);
    return kFailed;
  }

 private:
  using Action = std::function<absl::Status(Console&)>;

  Command Add(const char* name, const char* help, const Action& action) {
    Command command(app_.add_subcommand(name, help));
    command->callback([this, action] { action_ = action; });
    command.Switch("--json", json_, "Print one JSON object");
    return command;
  }

  void AddMaster() {
    Command command = Add("master", "Run a master",
                          [this](Console& console) { return RunMaster(master_, console); });
    command.Option("--listen", "HOST:PORT", master_.listen, AsWritten(ParseAddress),
                   "Where to listen (127.0.0.1:7420); port 0 takes a free one");
    AddInsecure(command, master_.insecure);
    command.Option("--heartbeat-interval", "SECONDS", master_.heartbeat_interval, ParseSeconds,
                   "Time between a worker's heartbeats (1)");
    command.Option("--heartbeat-misses", "N", master_.heartbeat_misses, NumberIn(2, 10'000),
                   "Missed heartbeats after which a worker is removed (5)");
    command.Option("--session-lease", "SECONDS", master_.session_lease, ParseSeconds,
                   "How long a session that nobody holds is kept (60)");
  }

  void AddWorker() {
    Command command = Add("worker", "Run a stand-alone worker",
                          [this](Console& console) { return RunWorker(worker_, console); });
    AddWorkerOptions(command);
    command.Option("--gpus", "LIST", worker_.gpu.devices, ParseGpus,
                   "The GPUs to use, such as 0,1 or none (all)");
  }

  void AddFileTransfer(const char* name, const char* help, const char* peer_flag,
                       decltype(&SendFile) run) {
    Command command = Add(name, help, [this, run](Console& console) {
      worker_.gpu.devices.emplace();  // Starting CUDA takes seconds.
      return run(transfer_, worker_, console);
    });
    command->add_option("FILE", transfer_.path, "The file")->required();
    command.Option(peer_flag, "PEER", transfer_.peer, AsWritten(ParsePeer), "The other end's name")
        ->required();
    AddWorkerOptions(command);
    command.Option("--session", "NAME", transfer_.session, AnyText,
                   "The session to meet in (files)");
  }

  void AddStatus() {
    Command command = Add("status", "Show workers, devices, sessions and links",
                          [this](Console& console) { return ShowStatus(client_, console); });
    AddMasterAddress(command, client_.master);
    command.Option("--timeout", "SECONDS", client_.timeout, ParseSeconds,
                   "How long to wait for the master (10)");
  }

  void AddDoctor() {
    Command command = Add("doctor", "Say what this host can do, and how to get the rest",
                          [this](Console& console) {
                            worker_.timeout = doctor_timeout_;
                            return RunDoctor(doctor_root_, worker_, console);
                          });
    command.Option("--root", "DIR", doctor_root_, AnyText,
                   "Read devices from a copy of sys and proc under DIR");
    command.Option("--timeout", "SECONDS", doctor_timeout_, ParseSeconds,
                   "How long to wait in each trial (10)");
    AddRdmaOptions(command, worker_.rdma);
  }

  void AddBench() {
    Command command =
        Add("bench", "Measure transfers between two local processes", [this](Console& console) {
          bench_.seconds = absl::ToDoubleSeconds(std::min(bench_time_, absl::Hours(24)));
          if (bench_device_.type == DeviceType::kGpu) bench_.gpu = bench_device_.index;
          bench_.allow_staging = !no_staging_;
          return ShowBench(bench_, console);
        });
    command.Option("--op", "LIST", bench_.ops, ListOf<std::string>(ParseOp),
                   "send, pingpong or both (send,pingpong)");
    command.Option("--sizes", "LIST", bench_.sizes, ListOf<uint64_t>(ParseByteSize),
                   "Message sizes (8,64K,1M,64M)");
    command.Option("--seconds", "SECONDS", bench_time_, ParseSeconds,
                   "Timed length of each measurement (1)");
    command.Option("--window", "N", bench_.window, NumberIn(1, 10'000),
                   "Sends in flight; 1 measures a blocking send");
    command.Option("--device", "DEVICE", bench_device_, ParseDevice,
                   "Where the tensors are: cpu or cuda:N (cpu)");
    command.Switch("--no-staging", no_staging_,
                   "Fail rather than move GPU memory through the host");
    AddTransportAndTimeout(command, bench_.transport, bench_.timeout);
    AddRdmaOptions(command, bench_.rdma);

    Command peer(app_.add_subcommand(kBenchPeerCommand)->group(""));
    peer->add_option("role", bench_role_)->required();
    peer->add_option("case", bench_case_)->required();
    peer->callback([this] {
      action_ = [this](Console& console) {
        return ServeBenchPeer(bench_role_, bench_case_, console);
      };
    });
  }

  void AddWorkerOptions(Command& command) {
    AddMasterAddress(command, worker_.master);
    command
        .Option("--name", "JOB/TASK", worker_.name, AsWritten(WorkerName::Parse),
                "This worker's name, such as trainer/0")
        ->required();
    AddTransportAndTimeout(command, worker_.transport, worker_.timeout);
    // Not --listen: its variable, set for a master, would claim the master's port.
    command.Option("--bind", "HOST:PORT", worker_.listen, AsWritten(ParseAddress),
                   "Where to listen (a free port, on the route to the master)");
    command.Option("--advertise", "HOST:PORT", worker_.advertise, AnyText,
                   "What peers dial; %port% is the bound port");
    command.Option("--data-interface", "NAME", worker_.data_interface, AnyText,
                   "The interface for TCP (the one that routes to the master)");
    AddRdmaOptions(command, worker_.rdma);
    AddInsecure(command, worker_.insecure);
  }

  static void AddRdmaOptions(Command& command, RdmaOptions& rdma) {
    const auto as_text = [](std::string_view text) { return AnyText(std::string(text)); };
    command.Option("--rdma-devices", "LIST", rdma.devices, ListOf<std::string>(as_text),
                   "The RDMA ports to use, such as mlx5_0,mlx5_1:1 (the fastest and nearest)");
    command.Option("--rdma-rails", "N", rdma.rails, NumberIn(1, 4), "How many to choose (2)");
    command.Option("--rdma-gid-index", "N", rdma.gid_index, NumberIn(0, 255), "The GID index");
    command.Option("--rdma-service-level", "N", rdma.service_level, NumberIn(0, 15),
                   "The service level");
    command.Option("--rdma-traffic-class", "N", rdma.traffic_class, NumberIn(0, 255),
                   "The traffic class");
  }

  static void AddMasterAddress(Command& command, std::string& address) {
    command
        .Option("--master", "HOST:PORT", address, AsWritten(ParseAddress), "The master's address")
        ->required();
  }

  static void AddTransportAndTimeout(Command& command, Transport& transport,
                                     absl::Duration& timeout) {
    command.Option("--transport", "NAME", transport, ParseTransport,
                   "auto, rdma, shm or tcp (auto)");
    command.Option("--timeout", "SECONDS", timeout, ParseSeconds,
                   "The longest that any one wait may take (600)");
  }

  static void AddInsecure(Command& command, bool& insecure) {
    command.Switch("--insecure", insecure,
                   "Allow listening beyond loopback, trusting all who can connect");
  }

  CLI::App app_{"Moves tensors between processes.", "tensorferry"};
  Action action_;
  bool json_ = false;
  MasterOptions master_;
  WorkerOptions worker_;
  ClientOptions client_{.timeout = absl::Seconds(10)};
  FileTransfer transfer_;
  BenchPlan bench_{{"send", "pingpong"}, {8, 64 << 10, 1 << 20, 64 << 20}, {}, 0, Transport::kAuto,
                   kDefaultTimeout};
  absl::Duration bench_time_ = absl::Seconds(1);
  DeviceId bench_device_;
  bool no_staging_ = false;
  std::string doctor_root_ = "/";
  absl::Duration doctor_timeout_ = absl::Seconds(10);
  std::string bench_role_;
  std::string bench_case_;
};

}  // namespace
}  // namespace tensorferry

int main(int argc, char** argv) try {
  const std::stop_token interrupt = tensorferry::WatchForInterrupt();
  return tensorferry::CommandLine().Run(argc, argv, interrupt);
} catch (const std::exception& error) {
  std::fprintf(stderr, "tensorferry: error: %s\n", error.what());
  return tensorferry::kFailed;
}
