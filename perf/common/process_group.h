// For benchmarks whose helpers are the same program run again, and talk over standard input.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "perf/common/checked.h"
#include "perf/common/child_process.h"
#include "perf/common/line_socket.h"
#include "perf/common/statistics.h"

namespace tensorferry {

using Helpers = std::vector<std::unique_ptr<ChildProcess>>;

inline std::string AnswerOf(const ChildProcess& helper) {
  std::optional<std::string> line = ReceiveLine(helper.socket(), Now() + std::chrono::minutes(3));
  if (!line) throw std::runtime_error("a helper process failed");
  return *std::move(line);
}

// The sum of their answers.
inline int AskAll(const Helpers& helpers, const std::string& command) {
  int sum = 0;
  for (const auto& helper : helpers) SendLine(helper->socket(), command);
  for (const auto& helper : helpers) sum += std::stoi(AnswerOf(*helper));
  return sum;
}

}  // namespace tensorferry
