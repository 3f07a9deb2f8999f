// The kernels that find and apply the Changes of tensor/changes.h.
#pragma once

#include <cstdint>

#include "devices/layout_part.h"

namespace tensorferry {

inline constexpr char kFindChangesKernelName[] = "tensorferry_find_changes";
inline constexpr char kApplyChangesKernelName[] = "tensorferry_apply_changes";
// Each thread compares this many elements, and lists its changes together.
inline constexpr uint64_t kChangeTile = 32;

struct FindChangesArguments {
  uint64_t before;  // The addresses of `count` adjacent, aligned elements.
  uint64_t after;
  uint64_t count;
  uint64_t element_size;
  uint64_t max_found;  // The lists' room. Further changes are only counted.
  uint64_t found;      // The address of a 32-bit counter that starts as 0.
  uint64_t positions;
  uint64_t flips;
};

template <typename Word, typename Memory>
FERRY_ON_HOST_AND_GPU void FindChangesByWord(const FindChangesArguments& job, uint64_t first,
                                             Memory& memory) {
  const uint64_t size = job.element_size;
  const auto flip_at = [&](uint64_t offset) {
    return static_cast<Word>(memory.template At<Word>(job.before + offset) ^
                             memory.template At<Word>(job.after + offset));
  };
  uint32_t changed = 0;
  uint32_t count = 0;
  for (uint64_t i = 0; i < kChangeTile && first + i < job.count; ++i) {
    Word flips = 0;
    for (uint64_t at = 0; at < size; at += sizeof(Word)) flips |= flip_at((first + i) * size + at);
    changed |= (flips != 0 ? 1U : 0U) << i;
    count += flips != 0 ? 1 : 0;
  }
  if (count == 0) return;
  uint64_t place = memory.AtomicAdd(job.found, count);
  if (place + count > job.max_found) return;
  for (uint64_t position = first; changed != 0; changed /= 2, ++position) {
    if (changed % 2 == 0) continue;
    memory.template At<uint32_t>(job.positions + place * sizeof(uint32_t)) = position;
    for (uint64_t at = 0; at < size; at += sizeof(Word))
      memory.template At<Word>(job.flips + place * size + at) = flip_at(position * size + at);
    ++place;
  }
}

template <typename Memory>
FERRY_ON_HOST_AND_GPU void FindChangesInTile(const FindChangesArguments& job, uint64_t tile,
                                             Memory& memory) {
  const uint64_t first = tile * kChangeTile;
  if (job.element_size == 1) return FindChangesByWord<uint8_t>(job, first, memory);
  if (job.element_size == 2) return FindChangesByWord<uint16_t>(job, first, memory);
  if (job.element_size == 4) return FindChangesByWord<uint32_t>(job, first, memory);
  FindChangesByWord<uint64_t>(job, first, memory);
}

struct ApplyChangesArguments {
  LayoutTables tensor;
  uint64_t count;
  uint64_t element_size;
  uint64_t positions;  // The addresses of the two lists.
  uint64_t flips;
};

// Byte by byte, since a caller's elements need not be aligned.
template <typename Memory>
FERRY_ON_HOST_AND_GPU void ApplyChange(const ApplyChangesArguments& job, uint64_t change,
                                       Memory& memory) {
  if (change >= job.count) return;
  const uint64_t offset =
      memory.template At<uint32_t>(job.positions + change * sizeof(uint32_t)) * job.element_size;
  const uint64_t address = job.tensor.RunAt(job.tensor.PartAt(offset), offset).address;
  for (uint64_t at = 0; at < job.element_size; ++at) {
    const uint8_t flip = memory.template At<uint8_t>(job.flips + change * job.element_size + at);
    memory.template At<uint8_t>(address + at) ^= flip;
  }
}

}  // namespace tensorferry
