// Tensors with contents that tests can predict.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "absl/base/dynamic_annotations.h"

#include "tensorferry/tensor.h"

namespace tensorferry {

using Data = std::vector<uint8_t>;

// Above any eager limit, and several chunks on every transport.
inline constexpr size_t kLarge = (3 << 20) + 17;

// The sanitizers would take longer over these two loops than over the transfers.
__attribute__((no_sanitize("address", "thread", "undefined"))) inline Data Pattern(size_t size,
                                                                                   uint64_t seed) {
  Data data(size);
  uint8_t* bytes = data.data();
  uint64_t word = seed * 0x9e3779b97f4a7c15 + 1;
  for (size_t i = 0; i < size; i += sizeof(word)) {
    word = word * 6364136223846793005 + 1442695040888963407;
    const uint64_t mixed = word ^ (word >> 32);
    size - i >= sizeof(word) ? std::memcpy(bytes + i, &mixed, sizeof(word))
                             : std::memcpy(bytes + i, &mixed, size - i);
  }
  return data;
}

__attribute__((no_sanitize("address", "thread", "undefined"))) inline size_t CountBytes(
    const uint8_t* bytes, size_t size, uint8_t value) {
  size_t count = 0;
  for (size_t i = 0; i < size; ++i) count += bytes[i] == value ? 1 : 0;
  return count;
}

// For a test that peeks at a transfer under way, or whose reads are ordered by way of another
// process or the wire, which a thread sanitizer cannot follow.
template <typename Read>
auto Unwatched(const Read& read) {
  ABSL_ANNOTATE_IGNORE_READS_BEGIN();
  auto result = read();
  ABSL_ANNOTATE_IGNORE_READS_END();
  return result;
}

inline TensorView View(Data& data) { return {data.data(), {std::ssize(data)}}; }
inline TensorView View(const Data& data) { return {data.data(), {std::ssize(data)}}; }
TensorView View(Data&&) = delete;

inline Data BytesOf(const Tensor& tensor) {
  return {tensor.data<uint8_t>(), tensor.data<uint8_t>() + tensor.view().byte_size()};
}

// A view with its axes in a random order, with gaps, some of them backwards.
class RandomLayout {
 public:
  RandomLayout(std::mt19937& random, DType dtype, const Dims& shape) {
    std::vector<size_t> order(shape.size());
    for (size_t i = 0; i < order.size(); ++i) order[i] = order.size() - 1 - i;
    if (random() % 2 == 0) std::shuffle(order.begin(), order.end(), random);
    Dims strides(shape.size());
    int64_t span = 1;
    int64_t first = 0;
    for (size_t axis : order) {
      const int64_t stride = span * (random() % 4 == 0 ? 2 : 1) + (random() % 4 == 0 ? 1 : 0);
      const bool backwards = random() % 5 == 0 && shape[axis] > 0;
      strides[axis] = backwards ? -stride : stride;
      first += backwards ? stride * (shape[axis] - 1) : 0;
      span = stride * std::max<int64_t>(shape[axis], 1);
    }
    memory = Pattern(span * SizeOf(dtype), random());
    view = TensorView(static_cast<void*>(&memory[first * SizeOf(dtype)]), dtype, shape, strides);
  }

  // The elements in row-major order, found the slow and obvious way.
  Data Gather() const {
    Data bytes;
    ForEachElement([&](uint8_t* at) { bytes.insert(bytes.end(), at, at + SizeOf(view.dtype)); });
    return bytes;
  }

  // What `memory` should be once the view holds `bytes`.
  Data MemoryAfterScatter(const Data& bytes) const {
    Data expected = memory;
    const uint8_t* next = bytes.data();
    ForEachElement([&](const uint8_t* at) {
      std::memcpy(&expected[at - memory.data()], next, SizeOf(view.dtype));
      next += SizeOf(view.dtype);
    });
    return expected;
  }

  Data memory;
  TensorView view;

 private:
  template <typename Visit>
  void ForEachElement(Visit visit) const {
    for (int64_t i = 0; i < view.element_count(); ++i) {
      int64_t offset = 0;
      int64_t rest = i;
      for (size_t axis = view.shape.size(); axis-- > 0; rest /= view.shape[axis]) {
        offset += rest % view.shape[axis] * view.strides[axis];
      }
      visit(static_cast<uint8_t*>(view.data) + offset * static_cast<int64_t>(SizeOf(view.dtype)));
    }
  }
};

inline std::vector<DType> EveryDType() {
  std::vector<DType> all;
  while (SizeOf(static_cast<DType>(all.size())) > 0) all.push_back(static_cast<DType>(all.size()));
  return all;
}

}  // namespace tensorferry
