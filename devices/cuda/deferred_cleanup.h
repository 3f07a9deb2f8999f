#pragma once

#include <functional>

namespace tensorferry {

// Runs `task` on the "ferry-cleanup" thread every few milliseconds, until it returns true. Freeing
// or unmapping GPU memory can wait for all of the GPU's work, which no caller should have to.
void DeferCleanup(std::function<bool()> task);

}  // namespace tensorferry
