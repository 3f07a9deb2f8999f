#pragma once

#include <utility>
#include <vector>

#include "absl/status/status.h"

#include "base/mutex.h"
#include "tensor/strided.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// A tensor in host memory that receives elements of another dtype. Offsets count the bytes that
// arrive, and each byte may do so in either of two ways: by Write, which casts at once, or by being
// put in its place in the staging buffer, as a socket or a card does.
class CastingDestination {
 public:
  // `staging` has room for all the bytes that arrive, and must outlive its use.
  CastingDestination(StridedBytes target, DType dtype, DType arriving, std::byte* staging);

  const StridedBytes& target() const { return target_; }
  MutableBytes staging() const { return staging_; }
  uint64_t PreferredPieceAt(uint64_t offset) const;

  // Threads may write different ranges at once. An element that is cut is staged.
  void Write(uint64_t offset, Bytes bytes, Stores stores);
  // Casts what was staged. Call it once all bytes have arrived.
  absl::Status Finish();

 private:
  const StridedBytes target_;
  const DType dtype_;
  const DType arriving_;
  const MutableBytes staging_;

  Mutex mutex_;
  // The ranges of elements that Write has cast, in any order.
  std::vector<std::pair<uint64_t, uint64_t>> written_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
