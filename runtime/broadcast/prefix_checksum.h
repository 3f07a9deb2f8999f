#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "dataplane/transfer/checksum_job.h"

namespace tensorferry {

// Checksums a message from its first byte on, as far as its bytes are in place. A Broadcasting or a
// Relay owns it, and uses it under the engine lock.
class PrefixChecksum {
 public:
  // `on_end` is called once it has a result.
  PrefixChecksum(ProgressEngine& engine, const Payload& message, ProgressEngine::Closure on_end)
      : engine_(engine), message_(message), on_end_(std::move(on_end)) {}

  void ExtendTo(uint64_t size) REQUIRES_ENGINE;
  // Of the whole message.
  const std::optional<absl::StatusOr<uint64_t>>& result() const { return result_; }
  // Runs `then` once no GPU reads the message for it.
  void Stop(ProgressEngine::Closure then) REQUIRES_ENGINE;

 private:
  void OnPart(uint64_t length, const absl::StatusOr<std::vector<uint64_t>>& sums) REQUIRES_ENGINE;

  ProgressEngine& engine_;
  const Payload& message_;
  const ProgressEngine::Closure on_end_;
  std::shared_ptr<ChecksumJob> job_;
  uint64_t available_ = 0;
  uint64_t covered_ = 0;
  uint64_t checksum_ = 0;
  std::optional<absl::StatusOr<uint64_t>> result_;
  int gpu_reads_ = 0;
  ProgressEngine::Closure on_stopped_;
};

}  // namespace tensorferry
