// The kernels that copy and cast from one layout to another. Each warp moves one tile.
#pragma once

#include <cstdint>

#include "devices/layout_part.h"
#include "tensor/elements.h"

namespace tensorferry {

inline constexpr char kCopyKernelName[] = "tensorferry_copy";
inline constexpr char kCastKernelName[] = "tensorferry_cast";

inline constexpr uint32_t kLanes = 32;
inline constexpr uint32_t kTileBytes = 4096;
inline constexpr uint32_t kTileElements = 2048;  // Of a cast.

struct CopyArguments {
  LayoutTables from;
  LayoutTables to;
  uint64_t count;  // Bytes of a copy, or elements of a cast.
  uint32_t from_dtype;
  uint32_t to_dtype;
};

// One access of a thread.
template <uint32_t kSize>
struct alignas(kSize) Word {
  using Unit =
      std::conditional_t<kSize == 1, uint8_t, std::conditional_t<kSize == 2, uint16_t, uint32_t>>;
  Unit units[kSize / sizeof(Unit)];
};

// In all of these, `memory.template At<T>(address)` is the T there.

// Sets word i of `to` to convert(word i of `from`), for this lane's i. A lane makes several loads
// before its first store, because the memory's bandwidth needs that many under way.
template <typename To, typename From, typename Memory, typename Convert>
FERRY_ON_HOST_AND_GPU void ConvertAdjacent(uint64_t from, uint64_t to, uint32_t count,
                                           uint32_t lane, Memory& memory, Convert convert) {
  constexpr uint32_t kAhead = 4;
  const auto load = [&](uint64_t i) { return memory.template At<From>(from + i * sizeof(From)); };
  const auto store = [&](uint64_t i, From word) {
    memory.template At<To>(to + i * sizeof(To)) = convert(word);
  };
  uint32_t i = lane;
  for (; i + (kAhead - 1) * kLanes < count; i += kAhead * kLanes) {
    From words[kAhead];
    for (uint32_t k = 0; k < kAhead; ++k) words[k] = load(i + k * kLanes);
    for (uint32_t k = 0; k < kAhead; ++k) store(i + k * kLanes, words[k]);
  }
  for (; i < count; i += kLanes) store(i, load(i));
}

// Calls `use` with the widest Word whose size divides `bits`.
template <typename Use>
FERRY_ON_HOST_AND_GPU void WithWord(uint64_t bits, Use use) {
  if (bits % 16 == 0) return use(Word<16>{});
  if (bits % 8 == 0) return use(uint64_t{});
  if (bits % 4 == 0) return use(uint32_t{});
  if (bits % 2 == 0) return use(uint16_t{});
  use(uint8_t{});
}

FERRY_ON_HOST_AND_GPU inline uint64_t Least(uint64_t a, uint64_t b) { return a < b ? a : b; }

template <typename Memory>
FERRY_ON_HOST_AND_GPU void CopyTile(const CopyArguments& job, uint64_t tile, uint32_t lane,
                                    Memory& memory) {
  // In shorter runs the lanes would mostly be idle, so each finds its own words instead.
  constexpr uint64_t kLongRun = 256;
  const uint64_t end = Least((tile + 1) * kTileBytes, job.count);
  for (uint64_t at = tile * kTileBytes; at < end;) {
    const LayoutPart& from = job.from.PartAt(at);
    const LayoutPart& to = job.to.PartAt(at);
    const uint64_t left = Least(end, Least(from.start + from.length, to.start + to.length)) - at;
    if (Least(from.run, to.run) >= Least(left, kLongRun)) {
      const LayoutRun source = job.from.RunAt(from, at);
      const LayoutRun target = job.to.RunAt(to, at);
      const uint64_t length = Least(left, Least(source.length, target.length));
      WithWord(source.address | target.address | length, [&](auto word) {
        using Each = decltype(word);
        ConvertAdjacent<Each, Each>(source.address, target.address, length / sizeof(word), lane,
                                    memory, [](Each same) { return same; });
      });
      at += length;
      continue;
    }
    WithWord(from.word | to.word | (at - from.start) | (at - to.start) | left, [&](auto word) {
      for (uint64_t i = lane * sizeof(word); i < left; i += kLanes * sizeof(word)) {
        memory.template At<decltype(word)>(job.to.RunAt(to, at + i).address) =
            memory.template At<decltype(word)>(job.from.RunAt(from, at + i).address);
      }
    });
    at += left;
  }
}

// An element may lie at any address.
template <typename T, typename Memory>
FERRY_ON_HOST_AND_GPU void MoveElement(uint64_t address, Word<sizeof(T)>& element, bool store,
                                       Memory& memory) {
  using Whole = Word<sizeof(T)>;
  if (address % sizeof(T) == 0) {
    auto& there = memory.template At<Whole>(address);
    store ? there = element : element = there;
    return;
  }
  for (uint32_t i = 0; i < sizeof(T); ++i) {
    auto& there = memory.template At<uint8_t>(address + i);
    uint8_t& own = reinterpret_cast<uint8_t*>(&element)[i];
    store ? there = own : own = there;
  }
}

// A float of that type from its bytes. The narrow ones cannot be made without a value.
template <typename T>
FERRY_ON_HOST_AND_GPU T FloatAt(const void* bytes) {
  T value(0);
  memcpy(&value, bytes, sizeof(T));
  return value;
}

template <typename To, typename From, typename Memory>
FERRY_ON_HOST_AND_GPU void CastTileAs(const CopyArguments& job, uint64_t tile, uint32_t lane,
                                      Memory& memory) {
  constexpr uint32_t kWider = sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To);
  // More float8s at once would take registers from every cast, since all share one kernel.
  constexpr uint32_t kGroup =
      kWider < 4 && (sizeof(From) == 1 || sizeof(To) == 1) ? 4 : 16 / kWider;
  using Sources = Word<kGroup * sizeof(From)>;
  using Targets = Word<kGroup * sizeof(To)>;
  const auto convert = [from_dtype = job.from_dtype, to_dtype = job.to_dtype](From value) {
    return CastFloat<To>(value, from_dtype, to_dtype);
  };
  const uint64_t end = Least((tile + 1) * kTileElements, job.count);
  for (uint64_t at = tile * kTileElements; at < end;) {
    const LayoutPart& from = job.from.PartAt(at * sizeof(From));
    const LayoutPart& to = job.to.PartAt(at * sizeof(To));
    const uint64_t left = Least(end, Least((from.start + from.length) / sizeof(From),
                                           (to.start + to.length) / sizeof(To))) -
                          at;
    const LayoutRun source = job.from.RunAt(from, at * sizeof(From));
    const LayoutRun target = job.to.RunAt(to, at * sizeof(To));
    const uint64_t groups =
        Least(left, Least(source.length / sizeof(From), target.length / sizeof(To))) / kGroup;
    if (groups >= kLanes && source.address % sizeof(Sources) == 0 &&
        target.address % sizeof(Targets) == 0) {
      ConvertAdjacent<Targets, Sources>(
          source.address, target.address, groups, lane, memory, [&](Sources in) {
            Targets out;
            for (uint32_t k = 0; k < kGroup; ++k) {
              const To cast =
                  convert(FloatAt<From>(reinterpret_cast<const char*>(&in) + k * sizeof(From)));
              memcpy(reinterpret_cast<char*>(&out) + k * sizeof(To), &cast, sizeof(To));
            }
            return out;
          });
      at += groups * kGroup;
      continue;
    }
    for (uint64_t i = at + lane; i < at + left; i += kLanes) {
      Word<sizeof(From)> in{};
      MoveElement<From>(job.from.RunAt(from, i * sizeof(From)).address, in, false, memory);
      auto out = BitCast<Word<sizeof(To)>>(convert(FloatAt<From>(&in)));
      MoveElement<To>(job.to.RunAt(to, i * sizeof(To)).address, out, true, memory);
    }
    at += left;
  }
}

// Between two different floats. Every part holds whole elements.
template <typename Memory>
FERRY_ON_HOST_AND_GPU void CastTile(const CopyArguments& job, uint64_t tile, uint32_t lane,
                                    Memory& memory) {
  WithFloatType(job.from_dtype, [&](auto from) {
    WithFloatType(job.to_dtype, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      if constexpr (!std::is_same_v<From, To> || std::is_same_v<From, Float8>) {
        CastTileAs<To, From>(job, tile, lane, memory);
      }
    });
  });
}

}  // namespace tensorferry
