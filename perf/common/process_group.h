// Starting a benchmark's child processes, and giving them commands: one line each way.
#pragma once

#include "absl/strings/str_cat.h"

#include "perf/common/checked.h"
#include "perf/common/child_process.h"
#include "perf/common/line_socket.h"

namespace tensorferry {

using ProcessGroup = std::vector<std::unique_ptr<ChildProcess>>;

template <typename... Arguments>
std::unique_ptr<ChildProcess> StartChild(const Arguments&... arguments) {
  return Checked(ChildProcess::Start({absl::StrCat(arguments)...}));
}

inline std::string ReadReply(const ChildProcess& child) {
  std::optional<std::string> line = ReceiveLine(child.socket(), Now() + std::chrono::minutes(3));
  if (!line) throw std::runtime_error("a helper process failed");
  return *std::move(line);
}

// Has all the children run a command at once, and returns the sum of their replies.
inline int AskAll(const ProcessGroup& children, const std::string& command) {
  int sum = 0;
  for (const auto& child : children) SendLine(child->socket(), command);
  for (const auto& child : children) sum += std::stoi(ReadReply(*child));
  return sum;
}

// The child's side: replies with the number that `run` returns for each command.
template <typename Run>
void ServeCommands(Run run) {
  while (const std::optional<std::string> command = ReceiveLine(STDIN_FILENO))
    SendLine(STDIN_FILENO, absl::StrCat(run(*command)));
}

}  // namespace tensorferry
