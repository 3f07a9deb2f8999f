// Answers the calls of tests/fabric/remote/hosts.h.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <list>
#include <set>

#include "base/status.h"
#include "base/text.h"
#include "devices/gpu.h"
#include "perf/common/checked.h"
#include "tests/fabric/line_rate/host_facts.h"
#include "tests/fabric/program/commands.h"
#include "tests/fabric/remote/hosts.h"
#include "tests/simulated_cuda/controls.h"

namespace tensorferry::fabric {
namespace {

HostFacts OwnFacts() {
  std::vector<std::string> gpus;
  for (const Gpu* gpu : DiscoverGpus().value_or(std::vector<Gpu*>()))
    gpus.push_back(gpu->pci_address());
  HostFacts facts = HostFacts::Read(ListRdmaPorts(WorkerOptions().rdma.gid_index), gpus);
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  facts.simulated_gpus = driver != nullptr && dlsym(driver, simulated::kControlsSymbol) != nullptr;
  return facts;
}

// As arguments of `env`.
std::vector<std::string> CommandLineOf(const Program& program, const std::string& bin) {
  const std::set<std::string> own = {"tensorferry", "conformance_tests", "cuda_tests"};
  std::set<std::string> variables = {"RANK", "WORLD_SIZE"};
  variables.insert(kTestVariables.begin(), kTestVariables.end());
  std::vector<std::string> line = {"env"};
  for (const auto& [name, value] : program.variables) {
    if (!variables.contains(name)) Check(Invalid("a caller may not set ", Quoted(name)));
    line.push_back(absl::StrCat(name, "=", value));
  }
  if (!own.contains(program.name) && program.name != "ib_read_bw")
    Check(Invalid("a caller may not start ", Quoted(program.name)));
  line.push_back(own.contains(program.name) ? bin + "/" + program.name : program.name);
  line.insert(line.end(), program.arguments.begin(), program.arguments.end());
  return line;
}

// One caller's processes, which end with it.
class Callee {
 public:
  explicit Callee(std::string bin) : bin_(std::move(bin)) {
    fcntl(printed_.get(), F_SETFL, O_APPEND);
  }

  // Ends by the exception that says the caller has gone.
  void Serve(Session& session, const std::string& caller) {
    for (next_ = ReceiveJson(session, caller, absl::InfiniteDuration());;) {
      const Json request = JsonOf(next_);
      next_ = ReceiveJson(session, caller, absl::InfiniteDuration());
      SendJson(session, caller, Answer(request));
    }
  }

 private:
  Json Answer(const Json& request) {
    Json reply;
    try {
      reply["result"] = Perform(request);
    } catch (const std::exception& error) {
      reply["error"] = error.what();
    }
    std::string text(1 << 16, '\0');
    text.resize(std::max<ssize_t>(0, pread(printed_.get(), text.data(), text.size(), forwarded_)));
    forwarded_ += std::ssize(text);
    reply["printed"] = text;
    return reply;
  }

  Json Perform(const Json& request) {
    const std::string call = request.at("call");
    if (call == "facts") return OwnFacts();
    if (call == "start") return processes_[++started_] = Start(request.at("program")), started_;

    const int id = request.at("process");
    TestProcess& process = *processes_.at(id);
    const absl::Duration limit = absl::Seconds(request.at("seconds").get<double>());
    if (call == "poke") return process.Poke(), nullptr;
    if (call == "await") return process.AwaitPoke(limit);
    if (call == "raise") return process.Raise(request.at("signal")), nullptr;
    if (call == "frozen") return process.AwaitFrozen(limit);
    const TestProcess::Ending ending = process.Finish(limit);
    processes_.erase(id);
    return {{"status", ending.status}, {"output", ending.output}};
  }

  std::unique_ptr<TestProcess> Start(const Program& program) const {
    std::vector<std::string> line = CommandLineOf(program, bin_);
    std::vector<char*> argv;
    argv.reserve(line.size() + 1);
    for (std::string& word : line) argv.push_back(word.data());
    argv.push_back(nullptr);
    const cpu_set_t cores = CoresNear(program.near);
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      Check(ErrnoError("cannot start a process"));
    FileDescriptor ours(ends[0]);
    const FileDescriptor theirs(ends[1]);

    const pid_t pid = fork();
    if (pid < 0) Check(ErrnoError("cannot start a process"));
    if (pid > 0)
      return std::make_unique<LocalProcess>(std::make_unique<ChildProcess>(pid, std::move(ours)),
                                            [this] { return next_.done(); });
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (CPU_COUNT(&cores) >= kEnoughCores) sched_setaffinity(0, sizeof(cores), &cores);
    dup2(theirs.get(), STDIN_FILENO);
    dup2(theirs.get(), STDOUT_FILENO);
    dup2(printed_.get(), STDERR_FILENO);
    execvp(argv[0], argv.data());
    _exit(127);
  }

  const std::string bin_;
  Future<Message> next_;  // A caller waits for each reply, so meanwhile only its loss ends this.
  const FileDescriptor printed_{memfd_create("stderr", MFD_CLOEXEC)};
  off_t forwarded_ = 0;
  std::map<int, std::unique_ptr<TestProcess>> processes_;
  int started_ = 0;
};

}  // namespace

void ServeCalls(Session& session, const std::string& bin) {
  std::list<std::future<void>> callers;
  while (true) {
    const absl::StatusOr<Message> hello =
        session.Recv("hello", {.source = kAny, .timeout = absl::InfiniteDuration()}).Wait();
    if (!hello.ok()) return;
    callers.push_back(std::async(
        std::launch::async, [&, caller = hello->source] { Callee(bin).Serve(session, caller); }));
  }
}

}  // namespace tensorferry::fabric
