// What a process uses, from /proc.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"

namespace tensorferry {

// A field of its status, such as "VmRSS:".
inline double StatusMib(pid_t pid, std::string_view field) {
  std::ifstream status(absl::StrCat("/proc/", pid, "/status"));
  double kib = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kib;
  }
  return kib / 1024;
}

inline int CountDescriptors(pid_t pid) {
  return static_cast<int>(
      std::distance(std::filesystem::directory_iterator(absl::StrCat("/proc/", pid, "/fd")), {}));
}

}  // namespace tensorferry
