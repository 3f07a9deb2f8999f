// Turns running out of threads, descriptors or address space into an error.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tensorferry {

// Runs `start`, which makes a std::thread or the like. RESOURCE_EXHAUSTED if that throws.
absl::Status CatchExhaustion(absl::FunctionRef<void()> start);

// For an `error` such as EAGAIN from pthread_create, or EMFILE. It names the limit to raise.
absl::Status ExhaustionError(int error);

// These acquire `count` descriptors or threads (with their stacks and heaps), and release them.
// Call them before a library that would abort or hang if it ran short.
absl::Status CheckRoomForDescriptors(int count);
absl::Status CheckRoomForThreads(int count);

}  // namespace tensorferry
