#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"

#include "base/strided.h"

namespace tensorferry {

// The memory of one message's tensors, addressed as one sequence of bytes.
class Payload {
 public:
  void Append(StridedBytes tensor);
  uint64_t size() const { return size_; }

  std::vector<MutableBytes> Extents() const;
  // Whether a tensor of at least `length` bytes is cut into shorter runs.
  bool HasRunsShorterThan(uint64_t length) const;

  // The adjacent bytes from `offset` on; empty at the end.
  MutableBytes RunAt(uint64_t offset) const;
  void Pack(uint64_t offset, MutableBytes to) const;
  void Unpack(uint64_t offset, Bytes from) const;

 private:
  struct Part {
    uint64_t start;
    StridedBytes bytes;
  };

  const Part* PartAt(uint64_t offset) const;
  template <typename Span, typename Copy>
  void ForEachPart(uint64_t offset, Span buffer, Copy copy) const;

  absl::InlinedVector<Part, 1> parts_;
  uint64_t size_ = 0;
};

}  // namespace tensorferry
