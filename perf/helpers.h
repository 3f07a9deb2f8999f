// For benchmarks whose helpers are the same program run again, and talk over standard input.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "perf/child_process.h"
#include "perf/line_socket.h"

namespace tensorferry {

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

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

inline double SecondsSince(Instant start) {
  return std::chrono::duration<double>(Now() - start).count();
}

}  // namespace tensorferry
