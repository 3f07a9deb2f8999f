#pragma once

#include <vector>

#include "perf/bench/gpu_twin.h"
#include "perf/common/checked.h"
#include "perf/common/stamped_buffer.h"

namespace tensorferry::bench {

// The buffers of one end of a flow, in host memory or on a GPU. It throws if bytes are wrong.
class Slots {
 public:
  // Host memory if `gpu` is negative.
  Slots(size_t count, uint64_t size, uint64_t block_size, int gpu) {
    for (size_t i = 0; i < count; ++i)
      buffers_.push_back(Checked(StampedBuffer::Allocate(size, block_size)));
    for (size_t i = 0; gpu >= 0 && i < count; ++i)
      twins_.push_back(Checked(GpuTwin::Of(buffers_[i], gpu)));
  }

  size_t size() const { return buffers_.size(); }
  TensorView View(size_t slot) const {
    return twins_.empty() ? buffers_[slot].view() : twins_[slot].view();
  }

  void Write(size_t slot, uint64_t number, Coverage coverage) {
    buffers_[slot].Write(number, coverage);
    if (!twins_.empty()) Check(twins_[slot].Upload(coverage));
  }
  void Verify(size_t slot, uint64_t number, Coverage coverage) const {
    Require(OnHost(slot, coverage).Holds(number, coverage));
  }
  void VerifyBlocks(Coverage coverage, const std::vector<int64_t>& from,
                    const std::vector<int64_t>& to) const {
    Require(OnHost(0, coverage).HoldsBlocks(0, coverage, from, to));
  }

 private:
  const StampedBuffer& OnHost(size_t slot, Coverage coverage) const {
    if (!twins_.empty()) Check(twins_[slot].Download(coverage));
    return buffers_[slot];
  }
  static void Require(bool intact) {
    if (!intact) Check(absl::DataLossError("the bytes that arrived were not the ones sent"));
  }

  std::vector<StampedBuffer> buffers_;
  std::vector<GpuTwin> twins_;
};

}  // namespace tensorferry::bench
