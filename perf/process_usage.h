// What a process uses, from /proc.
#pragma once

#include <sys/types.h>
#include <unistd.h>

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

// How far this process's resident memory has peaked above what it was when this was made.
class Growth {
 public:
  Growth() { std::ofstream("/proc/self/clear_refs") << "5"; }  // Forgets the earlier peak.

  double mib() const { return StatusMib(getpid(), "VmHWM:") - before_; }

 private:
  const double before_ = StatusMib(getpid(), "VmRSS:");
};

// Of all this process's threads, in its own code and in the kernel.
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
