#pragma once

#include <cstdint>
#include <string>

namespace tensorferry {

// What this process can still fill before the kernel kills it: the least that the host and each of
// its cgroups have left. Allocating more would succeed, because Linux overcommits. `root` is where
// /proc and /sys are.
uint64_t AvailableMemory(const std::string& root = "");

}  // namespace tensorferry
