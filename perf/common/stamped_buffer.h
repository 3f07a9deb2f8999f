#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

#include "tensorferry/tensor.h"

namespace tensorferry {

// How much of a message is written and checked.
enum class Coverage {
  kEveryByte,
  kStamps,  // Eight bytes in every 16 KiB, which is less than any chunk, and the last bytes.
};

// Heap memory filled with a pattern that depends on a message's number and on each byte's offset,
// so that a check detects a stale, missing or misplaced chunk.
class StampedBuffer {
 public:
  // With `block_size`, a multiple of 8, each block has a stamp too.
  static absl::StatusOr<StampedBuffer> Allocate(uint64_t size, uint64_t block_size = 0);

  TensorView view() const { return {data_.get(), {static_cast<int64_t>(size_)}}; }
  // The bytes that `coverage` covers.
  std::vector<TensorView> PartsFor(Coverage coverage) const;
  void Write(uint64_t number, Coverage coverage);
  bool Holds(uint64_t number, Coverage coverage) const;
  // Whether each block `to[i]` is block `from[i]` of that message.
  bool HoldsBlocks(uint64_t number, Coverage coverage, const std::vector<int64_t>& from,
                   const std::vector<int64_t>& to) const;

 private:
  template <typename Visit>
  void ForEachWord(uint64_t number, Coverage coverage, Visit visit) const;

  std::unique_ptr<uint8_t, decltype(&std::free)> data_{nullptr, std::free};
  uint64_t size_ = 0;
  uint64_t block_size_ = 0;
  uint64_t stamp_every_ = 0;
};

}  // namespace tensorferry
