#include "devices/layout.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace tensorferry {
namespace {

constexpr uint64_t kWidestWord = 16;
// No size, address or distance of a real tensor comes near this.
constexpr int64_t kBeyondMemory = int64_t{1} << 60;

struct LayoutHeader {
  uint64_t parts;
  uint64_t axes;
  uint64_t blocks;
};

uint64_t CountBlocks(const LayoutPart& part) {
  return part.block_size == 0 ? 0 : (part.skip + part.length - 1) / part.block_size + 1;
}

// As std::ranges::minmax, whose branches scattered numbers would mispredict.
std::ranges::minmax_result<int64_t> BoundsOf(std::span<const int64_t> numbers) {
  int64_t lowest = numbers[0];
  int64_t highest = numbers[0];
  for (const int64_t number : numbers) {
    lowest = std::min(lowest, number);
    highest = std::max(highest, number);
  }
  return {lowest, highest};
}

uint32_t WordOf(const LayoutPart& part, const StridedAxis* axes) {
  uint64_t bits = kWidestWord | part.base | part.skip | part.length | part.run | part.block_stride;
  for (uint32_t i = 0; i < part.axis_count; ++i) bits |= axes[part.first_axis + i].stride;
  return 1U << std::countr_zero(bits);
}

template <typename T>
std::byte* PutTable(const std::vector<T>& table, std::byte* to) {
  // GCC's std::ranges::copy would move constant bytes one at a time.
  const Bytes bytes = std::as_bytes(std::span(table));
  return std::copy(bytes.begin(), bytes.end(), to);
}

template <typename T>
bool TakeTable(Bytes& rest, uint64_t count, std::vector<T>& table) {
  if (count > rest.size() / sizeof(T)) return false;
  table.resize(count);
  std::copy_n(rest.begin(), count * sizeof(T), std::as_writable_bytes(std::span(table)).begin());
  rest = rest.subspan(count * sizeof(T));
  return true;
}

}  // namespace

Layout::Layout(Bytes adjacent) {
  LayoutPart part{};
  part.base = reinterpret_cast<uint64_t>(adjacent.data());
  part.run = adjacent.size();
  Add(part, {0, adjacent.size()}, nullptr, nullptr);
}

void Layout::Append(const StridedBytes& tensor, ByteRange range, const BlockIndex* index,
                    int64_t block_stride) {
  LayoutPart part{};
  part.base = reinterpret_cast<uint64_t>(tensor.base());
  part.run = tensor.run_size();
  part.axis_count = tensor.axes().size();
  const int64_t* blocks = index != nullptr ? index->numbers().data() : nullptr;
  const bool blocks_form_one_run = index != nullptr && index->stretches() == 1 &&
                                   tensor.axes().empty() &&
                                   block_stride == static_cast<int64_t>(tensor.size());
  if (blocks_form_one_run) {
    part.base += blocks[0] * block_stride;
    part.run *= index->size();
  } else if (index != nullptr) {
    part.block_size = tensor.size();
    part.block_stride = block_stride;
  }
  Add(part, range, tensor.axes().data(), blocks);
}

void Layout::Add(LayoutPart part, ByteRange range, const StridedAxis* axes, const int64_t* blocks) {
  if (range.length == 0) return;
  part.start = size();
  part.length = range.length;
  part.skip = range.offset;
  if (part.block_size != 0) {
    blocks += part.skip / part.block_size;
    part.skip %= part.block_size;
    const size_t count = CountBlocks(part);
    if (blocks != copied_.from || count != copied_.count) {
      copied_ = {blocks, count, static_cast<uint32_t>(blocks_.size())};
      blocks_.insert(blocks_.end(), blocks, blocks + count);
    }
    part.first_block = copied_.place;
  } else if (part.axis_count == 0) {
    part.base += std::exchange(part.skip, 0);
    part.run = part.length;
  }
  part.first_axis = axes_.size();
  axes_.insert(axes_.end(), axes, axes + part.axis_count);
  part.word = WordOf(part, axes_.data());
  parts_.push_back(part);
}

Layout Layout::Window(ByteRange range) const {
  Layout window;
  for (const LayoutPart* part = range.length > 0 ? &tables().PartAt(range.offset) : nullptr;
       window.size() < range.length; ++part) {
    const uint64_t before = range.offset + window.size() - part->start;
    window.Add(*part,
               {part->skip + before, std::min(part->length - before, range.length - window.size())},
               axes_.data() + part->first_axis, blocks_.data() + part->first_block);
  }
  return window;
}

LayoutTables Layout::tables() const {
  return {parts_.data(), axes_.data(), blocks_.data(), static_cast<uint32_t>(parts_.size())};
}

std::optional<std::vector<MutableBytes>> Layout::Extents() const {
  std::vector<MutableBytes> extents;
  extents.reserve(parts_.size());
  std::span<const int64_t> listed;
  std::ranges::minmax_result<int64_t> numbers{};
  for (const LayoutPart& part : parts_) {
    __int128_t low = part.base;
    __int128_t high = low + part.run;
    for (const StridedAxis& axis : std::span(axes_).subspan(part.first_axis, part.axis_count)) {
      (axis.stride < 0 ? low : high) += __int128_t{axis.stride} * (axis.extent - 1);
    }
    if (part.block_size != 0) {
      const auto own = std::span(blocks_).subspan(part.first_block, CountBlocks(part));
      if (own.data() != listed.data() || own.size() != listed.size()) {
        numbers = BoundsOf(listed = own);
      }
      const bool rises = part.block_stride >= 0;
      low += __int128_t{part.block_stride} * (rises ? numbers.min : numbers.max);
      high += __int128_t{part.block_stride} * (rises ? numbers.max : numbers.min);
    }
    if (low < 0 || high > kBeyondMemory) return std::nullopt;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    extents.emplace_back(reinterpret_cast<std::byte*>(static_cast<uint64_t>(low)),
                         static_cast<size_t>(high - low));
  }
  return extents;
}

size_t Layout::encoded_size() const {
  return sizeof(LayoutHeader) + std::span(parts_).size_bytes() + std::span(axes_).size_bytes() +
         std::span(blocks_).size_bytes();
}

void Layout::Encode(std::byte* to) const {
  const LayoutHeader header{parts_.size(), axes_.size(), blocks_.size()};
  std::memcpy(to, &header, sizeof(header));
  PutTable(blocks_, PutTable(axes_, PutTable(parts_, to + sizeof(header))));
}

LayoutTables Layout::TablesAt(const std::byte* address) const {
  const std::byte* parts = address + sizeof(LayoutHeader);
  const std::byte* axes = parts + std::span(parts_).size_bytes();
  const std::byte* blocks = axes + std::span(axes_).size_bytes();
  return {reinterpret_cast<const LayoutPart*>(parts), reinterpret_cast<const StridedAxis*>(axes),
          reinterpret_cast<const int64_t*>(blocks), static_cast<uint32_t>(parts_.size())};
}

std::optional<Layout> Layout::Decode(Bytes encoded) {
  LayoutHeader header{};
  if (encoded.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, encoded.data(), sizeof(header));
  Bytes rest = encoded.subspan(sizeof(header));
  Layout layout;
  if (!TakeTable(rest, header.parts, layout.parts_) ||
      !TakeTable(rest, header.axes, layout.axes_) ||
      !TakeTable(rest, header.blocks, layout.blocks_) || !rest.empty()) {
    return std::nullopt;
  }
  uint64_t size = 0;
  for (const LayoutPart& part : layout.parts_) {
    if (part.start != size || size > kBeyondMemory || !layout.IsSound(part)) return std::nullopt;
    size += part.length;
  }
  return layout;
}

bool Layout::IsSound(const LayoutPart& part) const {
  const auto is_near = [](int64_t distance) {
    return -kBeyondMemory < distance && distance < kBeyondMemory;
  };
  if (std::max({part.length - 1, part.skip, part.run - 1}) > kBeyondMemory ||
      !is_near(part.block_stride) || uint64_t{part.first_axis} + part.axis_count > axes_.size() ||
      part.first_block + CountBlocks(part) > blocks_.size()) {
    return false;
  }
  uint64_t whole = part.run;
  for (const StridedAxis& axis : std::span(axes_).subspan(part.first_axis, part.axis_count)) {
    if (axis.extent < 2 || !is_near(axis.stride) ||
        __builtin_mul_overflow(whole, axis.extent, &whole)) {
      return false;
    }
  }
  return (part.block_size != 0 ? part.block_size == whole : part.skip + part.length <= whole) &&
         part.word == WordOf(part, axes_.data());
}

}  // namespace tensorferry
