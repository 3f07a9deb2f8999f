#include "tests/fabric/remote/test_process.h"

#include <sys/wait.h>

#include <array>
#include <csignal>

#include "perf/common/line_socket.h"

namespace tensorferry {

std::string TestProcess::Ending::Describe() const {
  return WIFSIGNALED(status) ? "was ended by signal " + std::to_string(WTERMSIG(status))
                             : "exited with status " + std::to_string(WEXITSTATUS(status));
}

void LocalProcess::Poke() { send(child_->socket(), "!", 1, MSG_NOSIGNAL); }

bool LocalProcess::AwaitPoke(absl::Duration limit) {
  char byte = 0;
  return AwaitOutput(After(limit)) && read(child_->socket(), &byte, 1) == 1;
}

void LocalProcess::Raise(int signal) { kill(child_->pid(), signal); }

bool LocalProcess::AwaitFrozen(absl::Duration limit) {
  for (const WaitLimit wait_limit{After(limit)};;) {
    siginfo_t info{};
    waitid(P_PID, child_->pid(), &info, WSTOPPED | WNOHANG | WNOWAIT);
    if (info.si_pid != 0) return true;
    if (give_up_() || !wait_limit.Pause(std::chrono::milliseconds(2))) return false;
  }
}

TestProcess::Ending LocalProcess::Finish(absl::Duration limit) {
  shutdown(child_->socket(), SHUT_WR);
  std::string output;
  std::array<char, 4096> piece{};
  for (const Instant deadline = After(limit); AwaitOutput(deadline);) {
    const ssize_t size = read(child_->socket(), piece.data(), piece.size());
    if (size <= 0) break;
    output.append(piece.data(), size);
  }
  Raise(SIGKILL);  // It has exited, unless it hangs.
  return {child_->Wait(), output};
}

bool LocalProcess::AwaitOutput(Instant deadline) const {
  while (!AwaitInput(child_->socket(), std::min(deadline, After(absl::Milliseconds(200))))) {
    if (Now() >= deadline || give_up_()) return false;
  }
  return true;
}

}  // namespace tensorferry
