#pragma once

#include "absl/strings/str_cat.h"

#include "base/thread_pool.h"

namespace tensorferry {

// The threads for kernels, sources and sinks. These may block, so each gets a thread, up to a
// limit.
class KernelThreads : public ThreadPool {
 public:
  explicit KernelThreads(int max_threads = 256,
                         WhenExhausted when_exhausted = WhenExhausted::kQueue)
      : ThreadPool("ferry-kernel", max_threads, when_exhausted,
                   absl::StrCat("a worker runs its limit of ", max_threads,
                                " ops at once, and further ones wait; those of aborted steps count "
                                "until they return")) {}
};

}  // namespace tensorferry
