#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "base/clock.h"

namespace tensorferry {

// For an even number of samples, the higher of the middle two.
inline double Median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

inline double SecondsSince(Instant start) {
  return std::chrono::duration<double>(Now() - start).count();
}

// A histogram that holds any number of latencies in fixed memory, each to within 0.4%.
class Latencies {
 public:
  void Add(Nanos sample) {
    const auto nanos = static_cast<uint64_t>(std::max<int64_t>(sample.count(), 0));
    const uint64_t shift = std::bit_width(nanos >> (kBits + 1));
    ++buckets_[(shift << kBits) + (nanos >> shift)];
    ++count_;
  }

  // The least latency that this share of them does not exceed.
  double QuantileMicros(double share) const {
    const double wanted = std::ceil(share * static_cast<double>(count_));
    uint64_t bucket = 0;
    for (uint64_t seen = buckets_[0]; static_cast<double>(seen) < wanted;)
      seen += buckets_[++bucket];
    const uint64_t shift = std::max<uint64_t>(bucket >> kBits, 1) - 1;
    const uint64_t lowest = (bucket - (shift << kBits)) << shift;
    const uint64_t middle = lowest + ((uint64_t{1} << shift) >> 1);
    return static_cast<double>(middle) / 1000;
  }

 private:
  static constexpr uint64_t kBits = 7;  // Each doubling has 128 buckets.

  std::vector<uint64_t> buckets_ = std::vector<uint64_t>(64 << kBits);
  uint64_t count_ = 0;
};

}  // namespace tensorferry
