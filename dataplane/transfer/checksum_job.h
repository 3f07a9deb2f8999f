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

// Checksums ranges of a payload once its earlier GPU work has ended, host memory 1 MiB at each poll
// so that transfers go on. Start's caller owns it, and cancels by dropping it. Used under the
// engine lock.
class ChecksumJob : public std::enable_shared_from_this<ChecksumJob> {
 public:
  using Done = std::function<void(const absl::StatusOr<std::vector<uint64_t>>&)>;

  // `payload` must outlive the job. With `sampled`, only each range's samples count, and the range
  // must lie in one tensor. `done` is called from a later poll. A GPU may still read the memory
  // after the job is dropped, which `on_reading` reports.
  static std::shared_ptr<ChecksumJob> Start(ProgressEngine& engine, const Payload& payload,
                                            std::vector<ByteRange> ranges, bool sampled,
                                            OnGpuReading on_reading, Done done) REQUIRES_ENGINE;

  ChecksumJob(ProgressEngine& engine, const Payload& payload, std::vector<ByteRange> ranges,
              bool sampled, OnGpuReading on_reading, Done done);

  // Right after Start: the first range continues bytes that have this checksum.
  void ContinueFrom(uint64_t checksum) { checksums_[0] = checksum; }

 private:
  void Resume(const absl::Status& status) REQUIRES_ENGINE;
  // Whether every range is done. If not, it has arranged to be resumed.
  absl::StatusOr<bool> Advance() REQUIRES_ENGINE;
  void AddFromGpu(Gpu& gpu, ByteRange range) REQUIRES_ENGINE;

  ProgressEngine& engine_;
  const Payload& payload_;
  const std::vector<ByteRange> ranges_;
  const bool sampled_;
  const OnGpuReading on_reading_;
  const Done done_;
  GpuWait stream_wait_;
  std::vector<uint64_t> checksums_;
  size_t current_ = 0;
  uint64_t taken_ = 0;  // Of the current range.
};

}  // namespace tensorferry
