#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/system.h"

namespace tensorferry {

// This program run again, with its standard input and output on one socket. It is killed when this
// object is destroyed, or when the thread that started it ends.
class ChildProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(std::vector<std::string> arguments);

  ChildProcess(pid_t pid, FileDescriptor socket) : pid_(pid), socket_(std::move(socket)) {}
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  int socket() const { return socket_.get(); }
  // Waits for the process to exit, and returns waitpid's status.
  int Wait();

 private:
  const pid_t pid_;
  const FileDescriptor socket_;
  std::optional<int> status_;
};

}  // namespace tensorferry
