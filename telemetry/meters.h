#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "base/config/transport_names.h"
#include "telemetry/event.h"

namespace tensorferry {

// One worker's counters and histograms. Its ProgressEngine owns them, and the engine lock guards
// them. They are plain numbers, since a message must not pay for atomics or label lookups.
struct Meters {
  static constexpr size_t kTransports = CountTransports();
  static constexpr size_t kActivities = static_cast<size_t>(Activity::kServeWrite) + 1;
  static constexpr size_t kCodes = static_cast<size_t>(absl::StatusCode::kUnauthenticated) + 1;
  // The buckets' bounds double from 1.024 us to 69 s, and the last has none.
  static constexpr int kFirstBoundLog2 = 10;
  static constexpr size_t kBuckets = 28;

  struct Transfers {
    // These three cover only the transfers that succeeded.
    uint64_t bytes = 0;
    uint64_t nanoseconds = 0;
    std::array<uint64_t, kBuckets> buckets = {};
    std::array<uint64_t, kCodes> failures = {};
  };

  struct OfTransport {
    std::array<Transfers, kActivities> transfers = {};
    uint64_t link_failures = 0;
    // How many links chose this transport because a faster one failed, copy memory that should move
    // in place, and stage GPU memory through the host.
    uint64_t path_fallbacks = 0;
    uint64_t copy_fallbacks = 0;
    uint64_t staging_fallbacks = 0;
    // Bytes of tensors that this worker's CPU copied into or out of packets and chunks.
    uint64_t copied_bytes = 0;
  };

  OfTransport& of(Transport transport) { return transports[static_cast<size_t>(transport)]; }

  void Count(const Event& transfer) {
    Transfers& totals = of(transfer.transport).transfers[static_cast<size_t>(transfer.activity)];
    if (transfer.code != 0) {
      ++totals.failures[std::min<size_t>(transfer.code, kCodes - 1)];
      return;
    }
    const auto nanoseconds = static_cast<uint64_t>((transfer.end - transfer.begin).count());
    totals.bytes += transfer.bytes;
    totals.nanoseconds += nanoseconds;
    const size_t bucket = std::bit_width(nanoseconds >> kFirstBoundLog2);
    ++totals.buckets[std::min(bucket, kBuckets - 1)];
  }

  bool counts_transfers = false;
  std::array<OfTransport, kTransports> transports = {};
};

}  // namespace tensorferry
