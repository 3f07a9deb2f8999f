#include "base/system.h"

#include <pthread.h>
#include <unistd.h>

#include <fstream>
#include <random>

namespace tensorferry {
namespace {

// Changes only in a child that has just been forked, which has one thread.
unsigned fork_generation = 0;

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (valid()) close(fd_);
}

ForkGuard::ForkGuard() : generation_(fork_generation) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });
}

bool ForkGuard::forked() const { return generation_ != fork_generation; }

absl::Status ForkGuard::Check() const {
  if (!forked()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this object belongs to the parent process and cannot be used after fork");
}

uint64_t RandomId() {
  std::random_device source("/dev/urandom");
  return std::uniform_int_distribution<uint64_t>(1)(source);
}

std::string ReadLine(const std::string& path) {
  std::string line;
  std::ifstream file(path);
  std::getline(file, line);
  return line;
}

}  // namespace tensorferry
