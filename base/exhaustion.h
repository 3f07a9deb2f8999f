// Turns running out of threads, descriptors or address space into an error.
#pragma once

#include <functional>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tensorferry {

// Runs `start`, which makes a std::thread or the like. RESOURCE_EXHAUSTED if that throws.
absl::Status CatchExhaustion(absl::FunctionRef<void()> start);

// Runs `run` on `thread`, which gets a name of at most 15 characters. Fails like CatchExhaustion.
absl::Status StartThread(std::jthread& thread, const char* name,
                         std::function<void(const std::stop_token&)> run);

// For an `error` such as EAGAIN from pthread_create, or EMFILE. It names the limit to raise.
absl::Status ExhaustionError(int error);

// These acquire `count` descriptors or threads (with their stacks and heaps), and release them.
// Call them before a library that would abort or hang if it ran short.
absl::Status CheckRoomForDescriptors(int count);
absl::Status CheckRoomForThreads(int count);

}  // namespace tensorferry
