#include "dataplane/backends/ucx/rdma/affinity.h"

#include <sched.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

#include "base/log.h"
#include "base/system.h"

namespace tensorferry {
namespace {

// Such as "0-15,32-47".
cpu_set_t ParseCpuList(const std::string& list) {
  cpu_set_t cpus{};
  for (const absl::string_view range : absl::StrSplit(list, ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(range, '-');
    unsigned first = 0;
    unsigned last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last)) continue;
    for (unsigned cpu = first; cpu <= last && cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &cpus);
  }
  return cpus;
}

}  // namespace

void BindProgressThread(ProgressEngine& engine, int numa_node, const std::filesystem::path& sysfs) {
  constexpr char kNotBound[] = "the progress thread is not bound: ";
  if (numa_node < 0) return Log(LogLevel::kWarning, kNotBound, "its RDMA port has no NUMA node");
  cpu_set_t cpus = ParseCpuList(
      ReadLine(sysfs / absl::StrCat("devices/system/node/node", numa_node, "/cpulist")));
  // A launcher may have given the node's other CPUs to other ranks.
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  CPU_AND(&cpus, &cpus, &allowed);
  if (!engine.BindBackground(cpus)) {
    Log(LogLevel::kWarning, kNotBound, "this process may use no CPU of NUMA node ", numa_node,
        ", where its RDMA port is");
  }
}

}  // namespace tensorferry
