#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"

#include "tests/fabric/line_rate/pairing.h"

namespace tensorferry::fabric {

// The transfers in flight, for `bench` too.
inline constexpr int kWindow = 16;

// The Gbit/s at which the second host reads from the first, or why there is no figure.
absl::StatusOr<double> RunIbReadBw(const TwoHosts& hosts, const CardPair& cards,
                                   std::optional<int> gpu, uint64_t bytes, double seconds);

}  // namespace tensorferry::fabric
