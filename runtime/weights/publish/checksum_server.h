#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "dataplane/transfer/checksum_job.h"
#include "runtime/calls/served_call.h"

namespace tensorferry {

// Answers the requests for checksums of one publication's pieces. They take turns, so that many
// readers cost one pass over a snapshot. Used under the engine's lock.
class ChecksumServer {
 public:
  struct Request {
    std::shared_ptr<ServedCall> call;
    bool sampled = false;
    Payload bytes;
    std::vector<ByteRange> pieces;
    // For each piece, what its checksum is remembered under. Empty if the memory may change.
    std::vector<std::string> keys;
  };

  void Add(ProgressEngine& engine, Request request);
  // The memory is not read after this.
  void Stop();

 private:
  void StartNext(ProgressEngine& engine);

  std::deque<Request> requests_;  // The first is the job's.
  std::shared_ptr<ChecksumJob> job_;
  absl::flat_hash_map<std::string, uint64_t> known_;
};

}  // namespace tensorferry
