#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

#include "dataplane/engine/gpu_wait.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/wire/payload.h"
#include "tensor/checksum.h"

namespace tensorferry {

// Checksums ranges of a payload once its earlier GPU work has ended, 1 MiB at each poll so that
// transfers go on. Start's caller owns it, and cancels by dropping it. Used under the engine lock.
class ChecksumJob : public std::enable_shared_from_this<ChecksumJob> {
 public:
  using Done = std::function<void(const absl::StatusOr<std::vector<uint64_t>>&)>;

  // `payload` must outlive the job. With `sampled`, only each range's samples count, and the range
  // must lie in one tensor. `done` is called from a later poll.
  static std::shared_ptr<ChecksumJob> Start(ProgressEngine& engine, const Payload& payload,
                                            std::vector<ByteRange> ranges, bool sampled, Done done)
      REQUIRES_ENGINE;

  ChecksumJob(ProgressEngine& engine, const Payload& payload, std::vector<ByteRange> ranges,
              bool sampled, Done done);

 private:
  void Resume(const absl::Status& status) REQUIRES_ENGINE;
  // Whether every range is done. If not, it has arranged to be resumed.
  absl::StatusOr<bool> Advance() REQUIRES_ENGINE;
  absl::Status AddFromGpu(Gpu& gpu, const std::vector<Slice>& slices) REQUIRES_ENGINE;

  ProgressEngine& engine_;
  const Payload& payload_;
  const std::vector<ByteRange> ranges_;
  const bool sampled_;
  const Done done_;
  GpuWait stream_wait_;
  std::vector<uint64_t> checksums_;
  size_t current_ = 0;
  uint64_t taken_ = 0;  // Of the current range.
};

}  // namespace tensorferry
