// The `tensorferry` command: its arguments, signals and exit status.

#include <pthread.h>

#include <csignal>
#include <functional>
#include <set>
#include <span>
#include <thread>

#include "absl/strings/str_join.h"

#include "base/exhaustion.h"
#include "base/system.h"
#include "cli/bench_command_line.h"
#include "cli/commands.h"
#include "cli/dataset_job_command_line.h"
#include "cli/flags.h"
#include "control/rpc/protocol.h"
#include "dataplane/transport/backend.h"
#include "dataplane/wire/frame.h"
#include "perf/bench/agent/agent.h"
#include "perf/bench/driver/agent_group.h"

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

std::string DescribeVersions() {
  std::set<std::string> libraries;
  for (const RegisteredBackend& backend : RegisteredBackends()) {
    if (backend.factory.library != nullptr) libraries.insert("\n" + backend.factory.library());
  }
  return absl::StrCat("tensorferry ", Version(), absl::StrJoin(libraries, ""), "\nlink protocol ",
                      kProtocolVersion, "\ncontrol protocol ", kControlProtocolVersion);
}

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.set_version_flag("--version", DescribeVersions);
    AddMaster();
    AddWorker();
    AddFileTransfer("send", "Send a .safetensors or .npy file to a waiting `recv`", "--to",
                    SendFile);
    AddFileTransfer("recv", "Receive a file from `send`", "--from", ReceiveFile);
    AddPublish();
    AddFetch();
    jobs_.AddTo(app_, std::bind_front(&CommandLine::AddTo, this));
    AddStatus();
    AddTrace();
    AddAuthority();
    AddDoctor();
    AddBench();
  }

  int Run(int argc, char** argv, const std::stop_token& interrupt) {
    // Before the parser, whose errors would repeat the secret.
    for (const std::string_view word : std::span(argv, argc)) {
      if (word == "--") break;
      if (word != "--token" && !word.starts_with("--token=")) continue;
      std::fputs("--token: others can read a command line; use --token-file or TENSORFERRY_TOKEN\n",
                 stderr);
      return kWrongUsage;
    }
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
    return AddTo(app_, name, help, action);
  }

  Command AddTo(CLI::App& parent, const char* name, const char* help, const Action& action) {
    Command command(parent.add_subcommand(name, help));
    command->callback([this, action] { action_ = action; });
    command.Switch("--json", json_, "Print one JSON object");
    return command;
  }

  void AddMaster() {
    Command command = Add("master", "Run a master",
                          [this](Console& console) { return RunMaster(master_, console); });
    command.Settings(master_);
    AddCredentials(command, master_.credentials);
  }

  void AddWorker() {
    Command command = Add("worker", "Run a stand-alone worker", [this](Console& console) {
      worker_.run_tasks = worker_.run_tasks.value_or(true);
      if (!no_bench_) worker_.ops.push_back(bench::AgentOp(worker_));
      return RunWorker(worker_, console);
    });
    AddWorkerOptions(command, worker_, FlagScope::kServer);
    command.Switch("--no-bench", no_bench_, "Take no part in `bench --master`");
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
    AddWorkerOptions(command, worker_);
    command.Option("--session", "NAME", transfer_.session, AnyText,
                   "The session to meet in (files)");
  }

  Command AddModelTransfer(const char* name, const char* help, decltype(&PublishModel) run) {
    Command command = Add(name, help, [this, run](Console& console) {
      worker_.gpu.devices.emplace();
      return run(model_, worker_, console);
    });
    command.Option("--readers", "N", model_.readers, NumberIn(1, 100'000),
                   "Serve until this many workers have fetched it");
    AddWorkerOptions(command, worker_);
    command->get_option("--name")->required(false);
    command.Option("--session", "NAME", model_.session, AnyText, "The session to meet in (files)");
    return command;
  }

  void AddPublish() {
    Command command = AddModelTransfer(
        "publish", "Serve a .safetensors file or a folder of shards to any number of readers",
        PublishModel);
    command->add_option("PATH", model_.path, "The file or folder")->required();
    command.Option("--as", "NAME", model_.name, SomeText,
                   "What readers ask for (the file's or folder's name, without .safetensors)");
    command.Option("--version", "N", model_.version, ParseWhole, "Its version (0)")
        ->envname("TENSORFERRY_MODEL_VERSION");
  }

  void AddFetch() {
    Command command = AddModelTransfer("fetch", "Store what is published as files", FetchModel);
    command->add_option("NAME", model_.name, "What to fetch")->required();
    command->add_option("PATH", model_.path, "The file or folder to write")->required();
    command.Option("--version", "N", model_.version, ParseWhole, "Which version (the highest)")
        ->envname("TENSORFERRY_MODEL_VERSION");
    command.Switch("--serve", model_.serve, "Serve other readers too, until interrupted");
  }

  void AddStatus() {
    Command command = Add("status", "Show workers, sessions, links, and what waits for what",
                          [this](Console& console) {
                            return watch_ ? WatchStatus(client_, watch_interval_, console)
                                          : ShowStatus(client_, console);
                          });
    AddClientOptions(command, client_);
    command.Switch("--watch", watch_, "Show it again and again, until interrupted");
    command.Option("--interval", "SECONDS", watch_interval_, ParseSeconds,
                   "The time in between (1)");
  }

  void AddTrace() {
    Command command =
        Add("trace", "Write one timeline of the cluster's work, for Perfetto",
            [this](Console& console) { return RecordTrace(trace_, client_, console); });
    command->add_option("FILE", trace_.path, "The file to write, such as trace.json")->required();
    AddClientOptions(command, client_);
    command
        .Option("--seconds", "SECONDS", trace_.duration, ParseSeconds,
                "How long to record, unless interrupted (5)")
        ->envname("TENSORFERRY_TRACE_SECONDS");
  }

  void AddAuthority() {
    Command command = Add(
        "authority", "Print the certificate by which other gRPC clients check a token's servers",
        [this](Console& console) { return ShowAuthority(client_.credentials, console); });
    AddToken(command, client_.credentials);
  }

  void AddDoctor() {
    Command command = Add("doctor", "Say what this host can do, and how to get the rest",
                          [this](Console& console) {
                            worker_.timeout = doctor_timeout_;
                            return RunDoctor(doctor_root_, worker_, console);
                          });
    command
        .Option("--root", "DIR", doctor_root_, AnyText,
                "Read devices from a copy of sys and proc under DIR")
        ->envname("TENSORFERRY_DOCTOR_ROOT");
    command.Option("--timeout", "SECONDS", doctor_timeout_, ParseSeconds,
                   "How long to wait in each trial (10)");
    command.Settings(worker_, FlagScope::kRdma);
  }

  void AddBench() {
    Command command = Add(
        "bench", "Measure transfers on this host, between a launcher's ranks, or between workers",
        [this](Console& console) { return RunBenchCommand(bench_, worker_, console); });
    AddBenchOptions(command, bench_);
    command.Option("--master", "HOST:PORT", worker_.master, AsWritten(ParseAddress),
                   "Measure this master's workers; under a launcher, meet there");
    AddWorkerOptions(command, worker_, FlagScope::kNetwork);

    Command child(app_.add_subcommand(bench::kRankCommand)->group(""));
    child->add_option("master", worker_.master)->required();
    child->add_option("rank", bench_rank_)->required();
    child->callback([this] {
      action_ = [this](Console& console) {
        return RunBenchChild(worker_.master, bench_rank_, console);
      };
    });
  }

  CLI::App app_{"Moves tensors between processes.", "tensorferry"};
  Action action_;
  bool json_ = false;
  MasterOptions master_ = BuiltIn<MasterOptions>();
  WorkerOptions worker_ = BuiltIn<WorkerOptions>();
  ClientOptions client_ = CommandClientOptions();
  FileTransfer transfer_;
  ModelTransfer model_;
  DatasetJobCommandLine jobs_;
  BenchRequest bench_;
  TraceRequest trace_;
  bool watch_ = false;
  absl::Duration watch_interval_ = absl::Seconds(1);
  int bench_rank_ = 0;
  bool no_bench_ = false;
  std::string doctor_root_ = "/";
  absl::Duration doctor_timeout_ = absl::Seconds(10);
};

}  // namespace
}  // namespace tensorferry

int main(int argc, char** argv) try {
  std::stop_token interrupt;
  const absl::Status watching =
      tensorferry::CatchExhaustion([&] { interrupt = tensorferry::WatchForInterrupt(); });
  if (!watching.ok()) throw std::runtime_error(std::string(watching.message()));
  return tensorferry::CommandLine().Run(argc, argv, interrupt);
} catch (const std::exception& error) {
  std::fprintf(stderr, "tensorferry: error: %s\n", error.what());
  return tensorferry::kFailed;
}
