#include "base/system.h"

#include <pthread.h>
#include <sys/resource.h>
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

std::string RandomBytes(size_t count) {
  std::random_device source("/dev/urandom");
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(source());
  return bytes;
}

uint64_t PhysicalMemory() {
  static const uint64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return bytes;
}

void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string ReadLine(const std::string& path) {
  std::string line;
  std::ifstream file(path);
  std::getline(file, line);
  return line;
}

}  // namespace tensorferry
