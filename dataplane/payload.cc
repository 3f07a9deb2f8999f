#include "dataplane/payload.h"

#include <algorithm>

namespace tensorferry {

void Payload::Append(StridedBytes tensor) {
  const uint64_t size = tensor.size();
  if (size > 0) parts_.push_back({size_, std::move(tensor)});
  size_ += size;
}

std::vector<MutableBytes> Payload::Extents() const {
  std::vector<MutableBytes> extents;
  extents.reserve(parts_.size());
  for (const Part& part : parts_) extents.push_back(part.bytes.Extent());
  return extents;
}

bool Payload::HasRunsShorterThan(uint64_t length) const {
  return std::any_of(parts_.begin(), parts_.end(), [length](const Part& part) {
    return part.bytes.size() >= length && part.bytes.run_size() < length;
  });
}

const Payload::Part* Payload::PartAt(uint64_t offset) const {
  return std::upper_bound(parts_.begin(), parts_.end(), offset,
                          [](uint64_t wanted, const Part& part) { return wanted < part.start; }) -
         1;
}

MutableBytes Payload::RunAt(uint64_t offset) const {
  if (offset == size_) return {};
  const Part* part = PartAt(offset);
  return part->bytes.RunAt(offset - part->start);
}

template <typename Span, typename Copy>
void Payload::ForEachPart(uint64_t offset, Span buffer, Copy copy) const {
  if (buffer.empty()) return;
  for (const Part* part = PartAt(offset); !buffer.empty(); ++part) {
    const uint64_t within = offset - part->start;
    const uint64_t length = std::min<uint64_t>(buffer.size(), part->bytes.size() - within);
    (part->bytes.*copy)(within, buffer.first(length));
    buffer = buffer.subspan(length);
    offset += length;
  }
}

void Payload::Pack(uint64_t offset, MutableBytes to) const {
  ForEachPart(offset, to, &StridedBytes::Pack);
}

void Payload::Unpack(uint64_t offset, Bytes from) const {
  ForEachPart(offset, from, &StridedBytes::Unpack);
}

}  // namespace tensorferry
