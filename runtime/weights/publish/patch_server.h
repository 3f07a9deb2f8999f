#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "runtime/calls/served_call.h"
#include "runtime/weights/delta/patch_maker.h"

namespace tensorferry {

// Answers requests for changes, for the OfferedVersion that owns it. Making patches would hold the
// engine lock too long, so that is done on the worker's "ferry-delta" threads.
class PatchServer {
 public:
  // Gets the serialised v1::Patches under the engine lock, and must keep this server alive. It is
  // not called if the call ends before its turn.
  using Done = std::function<void(absl::StatusOr<std::string>)>;

  void Add(ProgressEngine& engine, ThreadPool& threads, std::shared_ptr<ServedCall> call,
           PatchRequest request, Done done) REQUIRES_ENGINE;
  // Whether a thread is reading the memory.
  bool busy() const REQUIRES_ENGINE { return running_ > 0; }
  BlockChecksumCache& cache() { return cache_; }

 private:
  int running_ GUARDED_BY_ENGINE = 0;
  BlockChecksumCache cache_;
};

}  // namespace tensorferry
