#include "base/cgroups.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/str_split.h"

namespace tensorferry {

std::vector<Cgroup> CgroupsOf(const std::string& controller, const std::string& root) {
  std::vector<Cgroup> cgroups;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool is_v2 = fields[1].empty();
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (!is_v2 && std::ranges::count(controllers, controller) == 0) continue;
    // Controllers that share a mount each have a link to it.
    const std::string mount = root + "/sys/fs/cgroup/" + (is_v2 ? "" : controller);
    for (std::string path = fields[2] + "/"; path.starts_with('/');) {
      path.resize(path.rfind('/'));
      cgroups.push_back({mount + path, is_v2});
    }
  }
  return cgroups;
}

}  // namespace tensorferry
