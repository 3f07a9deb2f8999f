// Lines of text between a process and its child.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <string>

#include "base/clock.h"

namespace tensorferry {

inline void SendLine(int socket, const std::string& line) {
  send(socket, (line + "\n").data(), line.size() + 1, MSG_NOSIGNAL);
}

// Whether a line has begun to come, or the other end has hung up.
inline bool AwaitInput(int socket, Instant deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Now()).count();
  pollfd readable{socket, POLLIN, 0};
  return poll(&readable, 1, static_cast<int>(std::clamp<int64_t>(left, 0, INT32_MAX))) == 1;
}

// Returns nullopt at the deadline, or if the other end has hung up.
inline std::optional<std::string> ReceiveLine(int socket, Instant deadline = kNever) {
  std::string line;
  for (char next = 0; AwaitInput(socket, deadline) && read(socket, &next, 1) == 1; line += next) {
    if (next == '\n') return line;
  }
  return std::nullopt;
}

}  // namespace tensorferry
