#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "dataplane/transfer/checksum_job.h"
#include "runtime/calls/served_call.h"

namespace tensorferry {

// Answers checksum requests for the OfferedVersion that owns it, under the engine lock. Requests
// run one at a time and results are cached, so many readers cost one pass over a snapshot.
class ChecksumServer {
 public:
  struct Request {
    std::shared_ptr<ServedCall> call;
    bool sampled = false;
    Payload bytes;
    std::vector<ByteRange> pieces;
    // For each piece, its key in the cache. Empty if the memory may change.
    std::vector<std::string> keys;
  };

  void Add(ProgressEngine& engine, Request request) REQUIRES_ENGINE;
  // Calls `then` once the memory is no longer read, maybe at once.
  void Stop(ProgressEngine::Closure then = [] {}) REQUIRES_ENGINE;

 private:
  void StartNext(ProgressEngine& engine) REQUIRES_ENGINE;

  std::deque<Request> requests_;  // `job_` works on the first.
  std::shared_ptr<ChecksumJob> job_;
  absl::flat_hash_map<std::string, uint64_t> known_;
  // Kernels that read the memory share it. It holds guards that call Stop's `then`.
  std::weak_ptr<std::vector<Guard<struct StoppedTag>>> reading_;
};

}  // namespace tensorferry
