#include "dataplane/payload.h"

#include <algorithm>

namespace tensorferry {

void Payload::Append(StridedBytes tensor, Gpu* gpu) {
  const uint64_t size = tensor.size();
  if (size == 0) return;
  parts_.push_back({size_, std::move(tensor), gpu});
  size_ += size;
  if (any_gpu_ == nullptr) any_gpu_ = gpu;
}

std::vector<MutableBytes> Payload::HostExtents() const {
  std::vector<MutableBytes> extents;
  extents.reserve(parts_.size());
  for (const Part& part : parts_) {
    if (part.gpu == nullptr) extents.push_back(part.bytes.Extent());
  }
  return extents;
}

bool Payload::HasHostRunsShorterThan(uint64_t length) const {
  return std::any_of(parts_.begin(), parts_.end(), [length](const Part& part) {
    return part.gpu == nullptr && part.bytes.size() >= length && part.bytes.run_size() < length;
  });
}

const Payload::Part* Payload::PartAt(uint64_t offset) const {
  return std::upper_bound(parts_.begin(), parts_.end(), offset,
                          [](uint64_t wanted, const Part& part) { return wanted < part.start; }) -
         1;
}

uint64_t Payload::StretchAt(uint64_t offset, uint64_t most, uint64_t long_run) const {
  most = std::min(most, size_ - offset);
  if (any_gpu_ == nullptr && long_run == UINT64_MAX) return most;
  const Part* first = PartAt(offset);
  for (const Part* next = first + 1; next != parts_.end() && next->start < offset + most; ++next) {
    if (next->gpu != first->gpu || next->bytes.run_size() >= long_run) return next->start - offset;
  }
  return most;
}

MutableBytes Payload::RunAt(uint64_t offset) const {
  if (offset == size_) return {};
  const Part* part = PartAt(offset);
  return part->bytes.RunAt(offset - part->start);
}

// Calls visit(slice, bytes done so far).
template <typename Visit>
void Payload::ForEachSlice(uint64_t offset, uint64_t length, Visit visit) const {
  if (length == 0) return;
  const Part* part = PartAt(offset);
  for (uint64_t done = 0; done < length; ++part) {
    const uint64_t within = offset + done - part->start;
    const Slice slice{&part->bytes, within, std::min(length - done, part->bytes.size() - within)};
    visit(slice, done);
    done += slice.length;
  }
}

std::vector<Slice> Payload::SlicesAt(uint64_t offset, uint64_t length) const {
  std::vector<Slice> slices;
  ForEachSlice(offset, length, [&](const Slice& slice, uint64_t) { slices.push_back(slice); });
  return slices;
}

void Payload::Pack(uint64_t offset, MutableBytes to) const {
  ForEachSlice(offset, to.size(), [to](const Slice& slice, uint64_t done) {
    slice.tensor->Pack(slice.offset, to.subspan(done, slice.length));
  });
}

void Payload::Unpack(uint64_t offset, Bytes from) const {
  ForEachSlice(offset, from.size(), [from](const Slice& slice, uint64_t done) {
    slice.tensor->Unpack(slice.offset, from.subspan(done, slice.length));
  });
}

}  // namespace tensorferry
