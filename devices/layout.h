#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "devices/layout_part.h"
#include "tensor/block_index.h"
#include "tensor/checksum.h"
#include "tensor/strided.h"

namespace tensorferry {

// Where a sequence of bytes lies in memory: in ranges of strided tensors, and in lists of their
// blocks. A kernel can follow it as it is, so no work on the host depends on the number of runs. It
// is a plain value, which can pass to another thread or process.
class Layout {
 public:
  Layout() = default;
  explicit Layout(Bytes adjacent);
  Layout(const StridedBytes& tensor, ByteRange range) { Append(tensor, range); }

  // With an index, `tensor` is block 0 and `range` counts through the listed blocks.
  void Append(const StridedBytes& tensor, ByteRange range, const BlockIndex* index = nullptr,
              int64_t block_stride = 0);
  Layout Window(ByteRange range) const;

  uint64_t size() const { return parts_.empty() ? 0 : parts_.back().start + parts_.back().length; }
  std::span<const LayoutPart> parts() const { return parts_; }
  LayoutTables tables() const;
  // For each part, from its lowest address to its highest. Nothing if a part reaches outside the
  // address space, as only a peer's can.
  std::optional<std::vector<MutableBytes>> Extents() const;
  void Move(size_t part, int64_t distance) { parts_[part].base += distance; }

  // The tables, end to end.
  size_t encoded_size() const;
  void Encode(std::byte* to) const;
  // The tables of an encoding that has been copied to `address`.
  LayoutTables TablesAt(const std::byte* address) const;
  // Nothing unless every part stays within the tables and its own tensor.
  static std::optional<Layout> Decode(Bytes encoded);

 private:
  // Block numbers that an earlier part has copied. The layers of a KV cache all use the same.
  struct Copied {
    const int64_t* from = nullptr;
    size_t count = 0;
    uint32_t place = 0;
  };

  // Adds `range` of the bytes that `part` would have if it skipped none.
  void Add(LayoutPart part, ByteRange range, const StridedAxis* axes, const int64_t* blocks);
  bool IsSound(const LayoutPart& part) const;

  std::vector<LayoutPart> parts_;
  std::vector<StridedAxis> axes_;
  std::vector<int64_t> blocks_;
  Copied copied_;
};

}  // namespace tensorferry
