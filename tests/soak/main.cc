// Usage: soak shm|tcp|hosts|rdma FAULTS SEED [targets]

#include <filesystem>

#include "base/system.h"
#include "perf/common/line_socket.h"
#include "tests/soak/soak.h"

namespace tensorferry::soak {
namespace {

int RunMaster(const std::string& address, const std::string& state_dir) {
  const Master master = Must(
      Master::Start({.listen = address,
                     .heartbeat_interval = absl::FromChrono(HeartbeatTimeout()) / kHeartbeatMisses,
                     .heartbeat_misses = kHeartbeatMisses,
                     .state_dir = state_dir}));
  SendLine(STDIN_FILENO, "ready");
  ReceiveLine(STDIN_FILENO);
  return 0;
}

// Runs the worker in its host's namespace, under the same process id.
int EnterHost(const std::vector<std::string>& arguments) {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  execlp("ip", "ip", "netns", "exec", ("host" + arguments[1]).c_str(), self.c_str(), "worker",
         arguments[1].c_str(), arguments[2].c_str(), arguments[3].c_str(), arguments[4].c_str(),
         nullptr);
  throw std::runtime_error("cannot run ip");
}

int Run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 3)
    throw std::runtime_error("usage: shm|tcp|hosts|rdma FAULTS SEED [targets]");
  const std::string& role = arguments[0];
  if (role == "master") return RunMaster(arguments[1], arguments[2]);
  if (role == "host") return EnterHost(arguments);
  if (role == "worker") {
    dup2(STDERR_FILENO, STDOUT_FILENO);  // Only replies may go to the driver.
    return RunWorker(std::stoi(arguments[1]), arguments[2], Must(ParseTransport(arguments.at(3))),
                     std::stoull(arguments.at(4)));
  }
  setenv("TENSORFERRY_TOKEN", absl::StrCat(RandomId()).c_str(), 1);
  setenv("TENSORFERRY_LOG_LEVEL", "error", 0);  // Every fault is worth a warning.
  return RunDriver(
      {role, std::stoi(arguments[1]), std::stoull(arguments[2]), arguments.size() > 3});
}

}  // namespace
}  // namespace tensorferry::soak

int main(int argc, char** argv) try {
  return tensorferry::soak::Run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "soak: %s\n", error.what());
  return 1;
}
