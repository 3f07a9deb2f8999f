#pragma once

#include <filesystem>

#include "dataplane/engine/progress_engine.h"

namespace tensorferry {

// Keeps the engine's progress thread on those of this thread's CPUs that are on `numa_node`, which
// is that of the worker's ports. If there is none, it warns and leaves the thread alone.
void BindProgressThread(ProgressEngine& engine, int numa_node,
                        const std::filesystem::path& sysfs = "/sys");

}  // namespace tensorferry
