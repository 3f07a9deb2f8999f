// Turns running out of threads, descriptors or address space into an error.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tensorferry {

// Runs `start`, which makes a std::thread or the like. RESOURCE_EXHAUSTED if that throws.
absl::Status CatchExhaustion(absl::FunctionRef<void()> start);

// For an `error` such as EAGAIN from pthread_create, or EMFILE. It names the limit to raise.
absl::Status ExhaustionError(int error);

// These take what they ask for and give it back, before a call into a library that would abort or
// hang without it.
absl::Status CheckRoomForDescriptors(int count);
// With their stacks and heaps.
absl::Status CheckRoomForThreads(int count);

}  // namespace tensorferry
