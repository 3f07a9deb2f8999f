#include "runtime/broadcast/relay_chain.h"

#include <utility>

namespace tensorferry {

void RelayChain::Join(size_t receiver) {
  if (std::exchange(entries_[receiver].joined, true)) return;
  while (!joined_.empty() && entries_[joined_.back()].finished) joined_.pop_back();
  if (!joined_.empty()) entries_[receiver].source = joined_.back();
  joined_.push_back(receiver);
}

void RelayChain::Bypass(size_t receiver) {
  std::optional<size_t>& source = entries_[receiver].source;
  if (source) source = SourceOf(*source);
  while (source && entries_[*source].finished) source = SourceOf(*source);
}

// When one relay freezes, all that follow it stall. Only the first of them should move.
void RelayChain::OnStalled(size_t receiver, Instant now) {
  entries_[receiver].stalled_at = now;
  const std::optional<size_t> source = SourceOf(receiver);
  if (!source) return;
  const std::optional<Instant> earlier = entries_[*source].stalled_at;
  if (earlier && now - *earlier <= kRelayStall / 2) return;
  Finish(*source);
  Bypass(receiver);
}

size_t RelayChain::DepthOf(size_t receiver) const {
  size_t depth = 0;
  for (auto source = SourceOf(receiver); source; source = SourceOf(*source)) ++depth;
  return depth;
}

std::vector<size_t> RelayChain::ReadersOf(size_t receiver) const {
  std::vector<size_t> readers;
  for (const size_t each : joined_) {
    if (!entries_[each].finished && SourceOf(each) == receiver) readers.push_back(each);
  }
  return readers;
}

}  // namespace tensorferry
