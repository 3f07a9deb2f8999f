// Tensors that freeze their process part-way through a transfer.
#pragma once

#include "tests/conformance/harness.h"

namespace tensorferry {

// Far more than the buffers between two processes hold, so that a frozen end stops the other.
inline constexpr int64_t kHuge = 96 << 20;
inline constexpr int64_t kRow = 4096;

// Rows with gaps are packed by the library rather than by the kernel, which a trap would not stop.
class TrappedSource {
 public:
  TensorView view() const { return {memory_.data(), {kHuge / kRow, kRow}, {2 * kRow, 1}}; }

 private:
  TrappedMemory memory_{2 * kHuge, kHuge};
};

class TrappedDestination {
 public:
  TensorView view() const { return {memory_.data(), {kHuge / kRow, kRow}}; }

 private:
  TrappedMemory memory_{kHuge, 4 << 20};
};

inline TensorView Rows(Data& data) { return {data.data(), {std::ssize(data) / kRow, kRow}}; }

}  // namespace tensorferry
