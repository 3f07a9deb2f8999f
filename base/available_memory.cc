#include "base/available_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

#include "absl/strings/numbers.h"

#include "base/cgroups.h"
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
uint64_t RoomIn(const Cgroup& cgroup) {
  const auto& [folder, is_v2] = cgroup;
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
  for (const Cgroup& cgroup : CgroupsOf("memory", root)) room = std::min(room, RoomIn(cgroup));
  return room;
}

}  // namespace tensorferry
