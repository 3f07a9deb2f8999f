#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <vector>

#include "base/clock.h"

namespace tensorferry {

// A receiver asks for another source after this long without a piece.
inline constexpr Nanos kRelayStall = std::chrono::seconds(1);

// A root's record of who reads one broadcast from whom. Receivers are numbered from 0, and form a
// chain in the order of their Join. Each reads from an earlier one, so none can wait for itself.
class RelayChain {
 public:
  explicit RelayChain(size_t receivers) : entries_(receivers) {}

  // Repeatable.
  void Join(size_t receiver);
  // Has the receiver read from its source's source instead.
  void Bypass(size_t receiver);
  // The same, unless the source has just said that it is waiting too.
  void OnStalled(size_t receiver, Instant now);
  // It has the whole message, has failed or has stalled, and gets no new readers.
  void Finish(size_t receiver) { entries_[receiver].finished = true; }

  // Nothing for the root.
  std::optional<size_t> SourceOf(size_t receiver) const { return entries_[receiver].source; }
  size_t DepthOf(size_t receiver) const;
  // The unfinished receivers that read from this one.
  std::vector<size_t> ReadersOf(size_t receiver) const;

 private:
  struct Entry {
    bool joined = false;
    bool finished = false;
    std::optional<size_t> source;
    std::optional<Instant> stalled_at;
  };

  std::vector<Entry> entries_;
  std::vector<size_t> joined_;  // In order.
};

}  // namespace tensorferry
