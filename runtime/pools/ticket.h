// The name of a lease, as text for users and as a message for its owner.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "proto/peer.pb.h"

namespace tensorferry {

// A pool makes a ticket for its own lease, with only an id. One that is made in advance belongs to
// no pool, and carries its times. They are part of the name, so one name has one expiry.
struct Ticket {
  static absl::StatusOr<Ticket> MakeInAdvance(absl::Duration ttl, absl::Time now);
  // Fails if another pool made it.
  static absl::StatusOr<Ticket> Parse(std::string_view text, uint64_t pool_id);
  static Ticket From(const v1::LeaseName& name) {
    return {name.made_us(), name.ttl_us(), name.lease_id()};
  }

  std::string ToText(uint64_t pool_id) const;
  v1::LeaseName ToName(uint64_t pool_id) const;

  bool empty() const { return id == 0; }
  bool in_advance() const { return ttl_us != 0; }
  absl::Time made() const;
  absl::Time expiry() const;

  auto operator<=>(const Ticket&) const = default;  // The oldest first.

  uint64_t made_us = 0;  // Since 1970, by its maker's clock.
  uint64_t ttl_us = 0;
  uint64_t id = 0;
};

}  // namespace tensorferry
