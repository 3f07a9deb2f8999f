#include "dataplane/transfer/checksum_job.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/engine/gpu_wait.h"

namespace tensorferry {
namespace {

constexpr uint64_t kBytesPerPoll = 1 << 20;
constexpr uint64_t kBytesPerLaunch = 256 << 20;

}  // namespace

ChecksumJob::ChecksumJob(ProgressEngine& engine, const Payload& payload,
                         std::vector<ByteRange> ranges, bool sampled, OnGpuReading on_reading,
                         Done done)
    : engine_(engine),
      payload_(payload),
      ranges_(std::move(ranges)),
      sampled_(sampled),
      on_reading_(std::move(on_reading)),
      done_(std::move(done)),
      checksums_(ranges_.size()) {}

std::shared_ptr<ChecksumJob> ChecksumJob::Start(ProgressEngine& engine, const Payload& payload,
                                                std::vector<ByteRange> ranges, bool sampled,
                                                OnGpuReading on_reading, Done done) {
  auto job = std::make_shared<ChecksumJob>(engine, payload, std::move(ranges), sampled,
                                           std::move(on_reading), std::move(done));
  job->stream_wait_.Start(engine, payload.earlier_work,
                          std::bind_front(&ChecksumJob::Resume, job.get()));
  return job;
}

void ChecksumJob::Resume(const absl::Status& status) {
  const std::shared_ptr<ChecksumJob> self = shared_from_this();  // `done_` may drop it.
  const absl::StatusOr<bool> finished = status.ok() ? Advance() : status;
  if (!finished.ok()) return done_(finished.status());
  if (*finished) done_(checksums_);
}

absl::StatusOr<bool> ChecksumJob::Advance() {
  for (uint64_t work = 0; work < kBytesPerPoll;) {
    for (; current_ < ranges_.size() && taken_ == ranges_[current_].length; ++current_) taken_ = 0;
    if (current_ == ranges_.size()) return true;
    const uint64_t offset = ranges_[current_].offset + taken_;
    const uint64_t left = ranges_[current_].length - taken_;
    Gpu* gpu = payload_.GpuAt(offset);
    const uint64_t most = std::min(left, gpu != nullptr ? kBytesPerLaunch : kBytesPerPoll);
    const uint64_t length = sampled_ ? left : payload_.StretchAt(offset, most);
    FERRY_RETURN_IF_ERROR(payload_.CheckMemory(offset, length));
    taken_ += length;
    if (gpu != nullptr) return AddFromGpu(*gpu, {offset, length}), false;

    std::vector<Slice> slices = payload_.SlicesAt(offset, length);
    if (sampled_) {
      const Slice whole = std::exchange(slices, {})[0];
      for (const ByteRange& sample : SamplesOf(length)) {
        slices.push_back({whole.tensor, whole.offset + sample.offset, sample.length, whole.shift});
      }
    }
    for (const Slice& slice : slices) {
      checksums_[current_] =
          Crc64(*slice.tensor, {slice.offset, slice.length}, slice.shift, checksums_[current_]);
      work += std::max<uint64_t>(slice.length, 1024);  // A short slice costs a cache miss.
    }
  }
  engine_.NextRound([weak = weak_from_this()]() REQUIRES_ENGINE {
    if (const std::shared_ptr<ChecksumJob> job = weak.lock()) job->Resume(absl::OkStatus());
  });
  return false;
}

void ChecksumJob::AddFromGpu(Gpu& gpu, ByteRange range) {
  auto ranges = sampled_ ? SamplesOf(range.length) : decltype(SamplesOf(0)){{0, range.length}};
  for (ByteRange& each : ranges) each.offset += range.offset;
  const auto crc = std::make_shared<uint64_t>(checksums_[current_]);
  AfterCopy(engine_, gpu.Checksum(payload_.LayoutOf(ranges), crc),
            [weak = weak_from_this(), crc, read = on_reading_()](const absl::Status& status)
                REQUIRES_ENGINE {
                  if (const std::shared_ptr<ChecksumJob> job = weak.lock()) {
                    job->checksums_[job->current_] = *crc;
                    job->Resume(status);
                  }
                  read(absl::OkStatus());  // The job has reported any error.
                });
}

}  // namespace tensorferry
