#include "perf/common/child_process.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "base/status.h"

namespace tensorferry {

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(
    std::vector<std::string> arguments) {
  std::vector<char*> argv = {program_invocation_name};
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return ErrnoError("cannot start a process");
  }
  FileDescriptor ours(ends[0]);
  const FileDescriptor theirs(ends[1]);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return ErrnoError("cannot start a process");
  if (pid > 0) return std::make_unique<ChildProcess>(pid, std::move(ours));
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == parent && dup2(theirs.get(), STDIN_FILENO) >= 0 &&
      dup2(theirs.get(), STDOUT_FILENO) >= 0) {
    execv("/proc/self/exe", argv.data());
  }
  _exit(127);
}

ChildProcess::~ChildProcess() {
  if (!status_) kill(pid_, SIGKILL);
  Wait();
}

int ChildProcess::Wait() {
  int status = 0;
  while (!status_ && waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  status_ = status_.value_or(status);
  return *status_;
}

}  // namespace tensorferry
