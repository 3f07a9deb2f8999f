#include "base/usable_cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <sstream>
#include <thread>

#include "base/cgroups.h"
#include "base/system.h"

namespace tensorferry {
namespace {

std::optional<double> QuotaOf(const Cgroup& cgroup) {
  std::istringstream text(cgroup.is_v2 ? ReadLine(cgroup.folder + "/cpu.max")
                                       : ReadLine(cgroup.folder + "/cpu.cfs_quota_us") + " " +
                                             ReadLine(cgroup.folder + "/cpu.cfs_period_us"));
  double quota = 0;  // Without one, it is "max" or -1.
  double period = 0;
  if (!(text >> quota >> period) || quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

int CoresInAffinityMask() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return static_cast<int>(std::thread::hardware_concurrency());  // More than a cpu_set_t holds.
}

}  // namespace

std::optional<double> CpuQuota(const std::string& root) {
  std::optional<double> least;
  for (const Cgroup& cgroup : CgroupsOf("cpu", root)) {
    const std::optional<double> quota = QuotaOf(cgroup);
    if (quota && (!least || *quota < *least)) least = quota;
  }
  return least;
}

int UsableCores(const std::string& root) {
  const double cores = std::max(CoresInAffinityMask(), 1);
  return static_cast<int>(std::min(cores, std::ceil(CpuQuota(root).value_or(cores))));
}

}  // namespace tensorferry
