// Annotations for the engine lock, which ProgressEngine::Lock holds.
#pragma once

#include "absl/base/thread_annotations.h"

namespace tensorferry {

// Stands for "this worker's engine lock" in Clang's analysis, which cannot tell that the engines
// that two objects point to are the same one. Builds with kCheckLocks check that at run time.
struct ABSL_LOCKABLE EngineLockTag {};
inline EngineLockTag engine_lock;

#ifdef TENSORFERRY_CHECK_LOCKS
inline constexpr bool kCheckLocks = true;
#else
inline constexpr bool kCheckLocks = false;
#endif

}  // namespace tensorferry

// On a function or lambda that runs only under the engine lock.
#define REQUIRES_ENGINE ABSL_EXCLUSIVE_LOCKS_REQUIRED(::tensorferry::engine_lock)
// On a member that is used only under the engine lock.
#define GUARDED_BY_ENGINE ABSL_GUARDED_BY(::tensorferry::engine_lock)
