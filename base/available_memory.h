#pragma once

#include <cstdint>
#include <string>

namespace tensorferry {

// How many bytes this process can still use before the kernel kills it: the least that the host and
// each of its cgroups have left. Allocating more would succeed, because Linux overcommits. Tests
// put /proc and /sys under `root`.
uint64_t AvailableMemory(const std::string& root = "");

}  // namespace tensorferry
