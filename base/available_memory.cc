#include "base/available_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

#include "base/system.h"

namespace tensorferry {
namespace {

// From a file whose lines each start with a name and a number.
std::optional<uint64_t> ReadField(const std::string& path, const char* wanted) {
  std::ifstream file(path);
  std::string name;
  for (uint64_t value = 0; file >> name >> value;) {
    if (name == wanted) return value;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return std::nullopt;
}

// The page cache does not count as used, since the kernel gives it up first.
uint64_t RoomInCgroup(const std::string& folder, bool is_v2) {
  uint64_t limit = 0;
  const char* file = is_v2 ? "/memory.max" : "/memory.limit_in_bytes";
  if (!absl::SimpleAtoi(ReadLine(folder + file), &limit)) return UINT64_MAX;
  const std::string stat = folder + "/memory.stat";
  const uint64_t used = ReadField(stat, is_v2 ? "anon" : "total_rss").value_or(0) +
                        ReadField(stat, is_v2 ? "shmem" : "total_shmem").value_or(0);
  return limit - std::min(used, limit);
}

}  // namespace

uint64_t AvailableMemory(const std::string& root) {
  const std::optional<uint64_t> kib = ReadField(root + "/proc/meminfo", "MemAvailable:");
  uint64_t room = kib ? *kib << 10 : PhysicalMemory();
  std::ifstream cgroups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || !(fields[1].empty() || fields[1] == "memory")) continue;
    const std::string mount = root + "/sys/fs/cgroup/" + fields[1];
    for (std::string path = fields[2] + "/"; path.starts_with('/');) {
      path.resize(path.rfind('/'));
      room = std::min(room, RoomInCgroup(mount + path, fields[1].empty()));
    }
  }
  return room;
}

}  // namespace tensorferry
