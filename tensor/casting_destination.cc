#include "tensor/casting_destination.h"

#include <algorithm>

#include "base/status.h"
#include "tensor/cast.h"

namespace tensorferry {

CastingDestination::CastingDestination(StridedBytes target, DType dtype, DType arriving,
                                       std::byte* staging)
    : target_(std::move(target)),
      dtype_(dtype),
      arriving_(arriving),
      staging_(staging, target_.size() / SizeOf(dtype) * SizeOf(arriving)) {}

uint64_t CastingDestination::PreferredPieceAt(uint64_t offset) const {
  const size_t size = SizeOf(arriving_);
  const uint64_t count = target_.PreferredPieceAt(offset / size * SizeOf(dtype_)) / SizeOf(dtype_);
  return count == 0 ? 0 : std::min(count * size, StridedBytes::kMaxPreferredPiece) - offset % size;
}

void CastingDestination::Write(uint64_t offset, Bytes bytes, Stores stores) {
  const size_t size = SizeOf(arriving_);
  const size_t head = std::min<size_t>(bytes.size(), -offset % size);
  const uint64_t count = (bytes.size() - head) / size;
  const size_t tail = head + count * size;
  std::ranges::copy(bytes.first(head), staging_.data() + offset);
  std::ranges::copy(bytes.subspan(tail), staging_.data() + offset + tail);
  if (count == 0) return;

  const uint64_t first = (offset + head) / size;
  CastAndUnpack({target_, dtype_}, first, count, bytes.data() + head, arriving_, stores);
  const MutexLock lock(mutex_);
  if (!written_.empty() && written_.back().second == first) {
    written_.back().second += count;
  } else {
    written_.emplace_back(first, first + count);
  }
}

absl::Status CastingDestination::Finish() {
  const size_t size = SizeOf(arriving_);
  const uint64_t total = staging_.size() / size;
  const uint64_t most = StridedBytes::kMaxPreferredPiece / size;  // Between checks of the guard.
  const MutexLock lock(mutex_);
  std::ranges::sort(written_);
  written_.emplace_back(total, total);
  uint64_t done = 0;
  for (const auto& [first, end] : written_) {
    for (uint64_t count = 0; done < first; done += count) {
      if (target_.guard() != nullptr) FERRY_RETURN_IF_ERROR(target_.guard()->Check());
      count = std::min(first - done, most);
      CastAndUnpack({target_, dtype_}, done, count, &staging_[done * size], arriving_,
                    Stores::kCached);
    }
    done = std::max(done, end);
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
