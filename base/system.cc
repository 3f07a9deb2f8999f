#include "base/system.h"

#include <pthread.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace tensorferry {
namespace {

// Changes only in a child that has just been forked, which has one thread.
unsigned fork_generation = 0;

// getrandom needs no descriptor, and fails only on a kernel older than 3.17.
void FillRandomly(void* bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = getrandom(static_cast<char*>(bytes) + done, size - done, 0);
    if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
    if (count > 0) done += count;
  }
}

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
  uint64_t id = 0;
  while (id == 0) FillRandomly(&id, sizeof(id));
  return id;
}

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  FillRandomly(bytes.data(), count);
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

bool KernelIsAtLeast(const std::string& release, int major, int minor) {
  const std::vector<std::string> parts = absl::StrSplit(release, absl::ByAnyChar(".-"));
  std::pair<int, int> version;
  return parts.size() >= 2 && absl::SimpleAtoi(parts[0], &version.first) &&
         absl::SimpleAtoi(parts[1], &version.second) && version >= std::pair(major, minor);
}

const char* Version() { return TENSORFERRY_VERSION; }

}  // namespace tensorferry
