// Which cards and GPUs of the two hosts are measured together.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "tests/fabric/line_rate/host_facts.h"

namespace tensorferry::fabric {

using TwoHosts = std::array<HostFacts, 2>;
using CardPair = std::array<CardFacts, 2>;

// By name, and then those that are left in order.
inline std::vector<CardPair> PairCards(const TwoHosts& hosts) {
  std::vector<CardPair> pairs;
  std::vector<CardFacts> left;
  std::vector<CardFacts> right = hosts[1].cards;
  for (const CardFacts& card : hosts[0].cards) {
    const auto namesake = std::ranges::find(right, card.name, &CardFacts::name);
    if (namesake == right.end()) {
      left.push_back(card);
    } else {
      pairs.push_back({card, *namesake});
      right.erase(namesake);
    }
  }
  for (size_t i = 0; i < std::min(left.size(), right.size()); ++i)
    pairs.push_back({left[i], right[i]});
  return pairs;
}

// `bench` takes the same number on both hosts. Unset if one has no GPU.
inline std::optional<int> NearestGpu(const CardPair& cards) {
  const auto& [a, b] = std::tie(cards[0].gpu_distances, cards[1].gpu_distances);
  std::optional<int> best;
  for (int gpu = 0; gpu < std::min(std::ssize(a), std::ssize(b)); ++gpu) {
    if (!best || a[gpu] + b[gpu] < a[*best] + b[*best]) best = gpu;
  }
  return best;
}

}  // namespace tensorferry::fabric
