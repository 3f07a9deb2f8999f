// What a process uses, from /proc.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"

namespace tensorferry {

// A field such as "VmRSS:", in a file that counts KiB.
inline double MibIn(const std::string& path, std::string_view field) {
  std::ifstream file(path);
  double kib = 0;
  for (std::string word; file >> word;) {
    if (word == field) file >> kib;
  }
  return kib / 1024;
}

inline double StatusMib(pid_t pid, std::string_view field) {
  return MibIn(absl::StrCat("/proc/", pid, "/status"), field);
}

// What this process can allocate before its host, job or container runs out.
inline double FreeMib() {
  double free = MibIn("/proc/meminfo", "MemAvailable:");
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_unified = line.starts_with("0::");
    if (!is_unified && line.find(":memory:") == std::string::npos) continue;
    std::filesystem::path group = line.substr(line.find(":/") + 2);
    for (bool at_top = false; !at_top; group = group.parent_path()) {
      at_top = group.empty();
      std::ifstream file(is_unified ? "/sys/fs/cgroup" / group / "memory.max"
                                    : "/sys/fs/cgroup/memory" / group / "memory.limit_in_bytes");
      if (double limit = 0; file >> limit)
        free = std::min(free, limit / 0x1p20 - StatusMib(getpid(), "VmRSS:"));
    }
  }
  return free;
}

// How far this process's resident memory has peaked above what it was at construction.
class PeakMemoryGrowth {
 public:
  PeakMemoryGrowth() { std::ofstream("/proc/self/clear_refs") << "5"; }  // Resets the peak.

  double mib() const { return StatusMib(getpid(), "VmHWM:") - before_; }

 private:
  const double before_ = StatusMib(getpid(), "VmRSS:");
};

// User and system time of all this process's threads.
inline double OwnCpuSeconds() {
  timespec used{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) * 1e-9;
}

inline int CountDescriptors(pid_t pid) {
  return static_cast<int>(
      std::distance(std::filesystem::directory_iterator(absl::StrCat("/proc/", pid, "/fd")), {}));
}

}  // namespace tensorferry
