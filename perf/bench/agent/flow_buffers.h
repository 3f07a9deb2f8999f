#pragma once

#include <vector>

#include "base/ownership.h"
#include "devices/gpu.h"
#include "perf/common/checked.h"
#include "perf/common/stamped_buffer.h"

namespace tensorferry::bench {

// A FlowEndpoint's buffers, one for each slot of its window. On a GPU, each is a mirror of a host
// buffer in which the pattern is written and checked. Calls wait for the GPU, and throw on errors
// and wrong bytes.
class FlowBuffers {
 public:
  // Host memory if `gpu` is negative.
  FlowBuffers(size_t count, uint64_t size, uint64_t block_size, int gpu);

  size_t size() const { return host_.size(); }
  TensorView View(size_t slot) const {
    TensorView view = host_[slot].view();
    if (gpu_ != nullptr) {
      view.data = mirrors_[slot].get();
      view.device = {DeviceType::kGpu, gpu_->index()};
    }
    return view;
  }

  void Write(size_t slot, uint64_t number, Coverage coverage) {
    host_[slot].Write(number, coverage);
    if (gpu_ != nullptr) Copy(slot, coverage, /*to_gpu=*/true);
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
    if (gpu_ != nullptr) Copy(slot, coverage, /*to_gpu=*/false);
    return host_[slot];
  }
  static void Require(bool intact) {
    if (!intact) Check(absl::DataLossError("the bytes that arrived were not the ones sent"));
  }
  // Copies only the bytes that `coverage` covers.
  void Copy(size_t slot, Coverage coverage, bool to_gpu) const;

  std::vector<StampedBuffer> host_;
  Gpu* gpu_ = nullptr;
  std::vector<MemoryOwner> mirrors_;
};

}  // namespace tensorferry::bench
