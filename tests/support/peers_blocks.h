#pragma once

#include <fstream>
#include <string>

#include "absl/strings/match.h"

namespace tensorferry {

// How many blocks of its peers' mapped memory this process has mapped.
inline int CountPeersBlocks() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    if (absl::StrContains(line, " r--s ") && absl::StrContains(line, "memfd:tensorferry")) ++count;
  }
  return count;
}

}  // namespace tensorferry

#define SKIP_UNLESS_MAPPED()                   \
  if (GetParam().transport != Transport::kShm) \
  GTEST_SKIP() << "only peers on shared memory map each other's"
