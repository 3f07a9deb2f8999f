#pragma once

#include <string>
#include <vector>

namespace tensorferry {

struct Cgroup {
  std::string folder;  // In a container it may not exist.
  bool is_v2;
};

// The cgroups that may limit this process through `controller`, such as "memory": its own, and all
// above it. Tests put /proc and /sys under `root`.
std::vector<Cgroup> CgroupsOf(const std::string& controller, const std::string& root);

}  // namespace tensorferry
