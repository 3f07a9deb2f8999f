#include "runtime/broadcast/prefix_checksum.h"

namespace tensorferry {

void PrefixChecksum::ExtendTo(uint64_t size) {
  available_ = size;
  if (job_ != nullptr || result_ || covered_ == available_) return;
  const auto on_reading = [this]() -> GpuCallback {
    ++gpu_reads_;
    return [this](const absl::Status&) REQUIRES_ENGINE {
      if (--gpu_reads_ == 0 && on_stopped_) engine_.Defer(std::exchange(on_stopped_, nullptr));
    };
  };
  const uint64_t length = available_ - covered_;
  job_ = ChecksumJob::Start(engine_, message_, {{covered_, length}}, /*sampled=*/false, on_reading,
                            std::bind_front(&PrefixChecksum::OnPart, this, length));
  job_->ContinueFrom(checksum_);
}

void PrefixChecksum::OnPart(uint64_t length, const absl::StatusOr<std::vector<uint64_t>>& sums) {
  job_.reset();
  if (sums.ok()) {
    checksum_ = sums->front();
    covered_ += length;
    if (covered_ < message_.size()) return ExtendTo(available_);
  }
  result_ = sums.ok() ? absl::StatusOr<uint64_t>(checksum_) : sums.status();
  on_end_();
}

void PrefixChecksum::Stop(ProgressEngine::Closure then) {
  job_.reset();
  if (gpu_reads_ == 0) return then();
  on_stopped_ = std::move(then);
}

}  // namespace tensorferry
