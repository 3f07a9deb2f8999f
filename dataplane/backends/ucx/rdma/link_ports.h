#pragma once

#include <vector>

#include "dataplane/hardware/rail_plan.h"
#include "dataplane/transport/backend.h"

namespace tensorferry {

// The two offers of a link, as one of its ends sees them.
struct LinkPorts {
  bool dialled() const { return role == LinkRole::kDialled; }
  // The index of a rail's port in each offer.
  uint16_t OurPort(Rail rail) const { return dialled() ? rail.dialler : rail.answerer; }
  uint16_t TheirPort(Rail rail) const { return dialled() ? rail.answerer : rail.dialler; }

  absl::StatusOr<std::vector<Rail>> Plan(bool spares) const {
    return dialled() ? PlanRails(ours, theirs, spares) : PlanRails(theirs, ours, spares);
  }
  std::vector<size_t> Between(uint32_t our_place, uint32_t their_place,
                              const std::vector<Rail>& working) const {
    return dialled() ? RailsBetween(ours, our_place, theirs, their_place, working)
                     : RailsBetween(theirs, their_place, ours, our_place, working);
  }

  LinkRole role;
  PortOffer ours;
  PortOffer theirs;
};

}  // namespace tensorferry
