// Both functions read files, so keep their results. Tests put /proc and /sys under `root`.
#pragma once

#include <optional>
#include <string>

namespace tensorferry {

// How many cores' worth of time the strictest of this process's cgroups allows it, if any has a
// quota.
std::optional<double> CpuQuota(const std::string& root = "");

// How many threads that this one starts can run at once: the cores of its affinity mask, or the
// quota rounded up if that is less. At least 1.
int UsableCores(const std::string& root = "");

}  // namespace tensorferry
