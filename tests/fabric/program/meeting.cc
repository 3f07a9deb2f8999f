// How the two hosts find each other, and part.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "absl/cleanup/cleanup.h"

#include "base/config/launch.h"
#include "base/status.h"
#include "perf/common/checked.h"
#include "tensorferry/tensorferry.h"
#include "tests/fabric/program/commands.h"
#include "tests/fabric/remote/hosts.h"

namespace tensorferry::fabric {
namespace {

std::atomic<pid_t> script = 0;

// Without a launcher, a host is the first if it has that address.
Launch ReadLaunch(const std::string& first_host) {
  if (!first_host.empty()) {
    const HostPort first = Checked(Resolve({first_host, 0}));
    setenv("MASTER_ADDR", first_host.c_str(), /*overwrite=*/1);
    setenv("WORLD_SIZE", "2", /*overwrite=*/1);
    setenv("RANK", CheckCanListen(first).ok() ? "0" : "1", /*overwrite=*/0);
  }
  const std::optional<Launch> launch = Checked(Launch::Read());
  if (launch && launch->world_size() == 2) return *launch;
  throw StatusError(
      Invalid("start this as one task on each of two hosts, or run it on both with "
              "the same --first HOST"));
}

// Interrupts the script if this process is interrupted or the other host is lost, so that it
// reports what it has.
int RunScript(std::vector<std::string> command, const Future<Message>& other_host) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  const pid_t child = fork();
  if (child < 0) Check(ErrnoError("cannot start a process"));
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    execv(argv[0], argv.data());
    _exit(127);
  }
  script = child;
  for (const int number : {SIGINT, SIGTERM, SIGHUP})
    std::signal(number, [](int) { kill(script, SIGTERM); });

  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const absl::Status lost = other_host.Wait(absl::Milliseconds(100)).status();
    if (IsStillPending(lost)) continue;
    kill(child, SIGTERM);
    waitpid(child, nullptr, 0);
    Check(WithContext("the second host was lost", lost));
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

}  // namespace

int Meet(const std::string& bin, absl::Duration wait, const std::string& first_host,
         const std::vector<std::string>& command) {
  const Launch launch = ReadLaunch(first_host);
  const bool is_first = launch.rank() == 0;
  const Credentials credentials = Credentials::FromEnvironment();
  if (credentials.token.empty() && credentials.token_file.empty()) {
    Check(
        Invalid("the hosts start programs for each other, so both need the same secret in "
                "TENSORFERRY_TOKEN or TENSORFERRY_TOKEN_FILE"));
  }
  const Launch::OwnMaster place = Checked(launch.PlaceMaster(credentials, /*insecure=*/false));
  setenv(kHostsVariable, place.address.c_str(), /*overwrite=*/1);
  std::optional<Master> master;
  if (is_first) {
    // Tests may starve a host for longer than the usual 5 s.
    auto started = Master::Start({.listen = place.listen, .heartbeat_misses = 30, .state_dir = ""});
    Check(WithContext("cannot listen (TENSORFERRY_LAUNCH_PORT sets the port)", started.status()));
    master = *std::move(started);
  }

  const std::string other_name = is_first ? "second" : "first";
  std::fprintf(stderr, "==> waiting for the %s host at %s\n", other_name.c_str(),
               place.address.c_str());
  const auto met = [&](auto result) {
    Check(WithContext("did not meet the " + other_name + " host", result.status()));
    return *std::move(result);
  };
  WorkerOptions options = CallOptionsOf(HostWorker(launch.rank()), place.address);
  options.timeout = wait;
  Worker worker = met(Worker::Start(options));
  Session session = met(worker.Join(kHostsSession, {.wait_for = {{"host", 2}}}));
  const std::string other = HostWorker(1 - launch.rank());
  met(session.PathTo(other));
  const Future<Message> end =
      session.Recv("end", {.source = other, .timeout = absl::InfiniteDuration()});

  const std::jthread server([&] { ServeCalls(session, bin); });
  const absl::Cleanup stop = [&] { worker.Stop(); };
  if (!is_first) {
    std::fputs("==> the first host runs the tests, and writes the report\n", stderr);
    Check(WithContext("the first host was lost", end.Wait().status()));
    return 0;
  }
  const int status = RunScript(command, end);
  session.Send("end", TensorGroup(), {.to = other, .timeout = absl::Seconds(10)})
      .Wait()
      .IgnoreError();
  return status;
}

}  // namespace tensorferry::fabric
