#include "dataplane/hardware/rail_plan.h"

#include <algorithm>
#include <functional>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "base/status.h"
#include "base/text.h"
#include "dataplane/hardware/port_turns.h"

namespace tensorferry {
namespace {

using OfferedPort = PortOffer::Port;

// Ports can meet only if this is equal. RoCE is routed between subnets, within an address family.
std::string NetworkOf(const OfferedPort& port) {
  if (!port.ethernet) return "InfiniBand " + port.fabric;
  if (port.fabric == kLinkLocalFabric) return "link-local";
  return absl::StrContains(port.fabric, ':') ? "IPv6" : "IPv4";
}

// One end's ports, as one of its places sees them.
class PlaceView {
 public:
  PlaceView(const PortOffer& offer, uint32_t place) : offer_(offer), place_(place) {
    // GPUs that are equally near to the same ports take turns, as a host's workers do.
    size_t earlier_alike = 0;
    for (uint32_t other = 1; other < std::min(place, offer.places); ++other) {
      earlier_alike += std::ranges::all_of(offer.ports, [&](const OfferedPort& port) {
        return DistanceOf(port, other) == DistanceOf(port, place);
      });
    }
    const auto merit = [&](const OfferedPort& port) {
      return std::tuple(port.ethernet, port.gigabits, DistanceOf(port, place));
    };
    for (const OfferedPort& port : offer.ports) {
      size_t tied = 0;
      size_t position = 0;
      for (const OfferedPort& other : offer.ports) {
        if (&other == &port) position = tied;
        tied += merit(other) == merit(port);
      }
      turns_.push_back((position + tied - FirstPortOf(earlier_alike, offer.rails, tied)) % tied);
    }
  }

  int distance(size_t port) const { return DistanceOf(offer_.ports[port], place_); }
  // Its position among the ports that are as good.
  size_t turn(size_t port) const { return turns_[port]; }

 private:
  static int DistanceOf(const OfferedPort& port, uint32_t place) {
    return place < port.distances.size() ? port.distances[place] : 0;
  }

  const PortOffer& offer_;
  const uint32_t place_;
  std::vector<size_t> turns_;
};

// Two ports that may meet.
struct Pairing {
  // What a transfer's rails have in common. Less is better. Speed comes first, because a slow card
  // nearby is usually the one for storage or management.
  auto grade() const {
    return std::tuple(-int64_t{gigabits}, !same_fabric, !same_fabric && !counterparts, ethernet,
                      -int64_t{faster_gigabits});
  }

  Rail rail;
  uint32_t gigabits = 0;  // Of the slower port.
  uint32_t faster_gigabits = 0;
  bool ethernet = false;
  bool same_fabric = false;   // Otherwise it is a guess that there is a route.
  bool counterparts = false;  // They have the same position in their hosts.
};

using Pairings = std::vector<Pairing>;

// Ranks the pairs of two offers' ports.
class Planner {
 public:
  Planner(const PortOffer& dialler, const PortOffer& answerer)
      : dialler_(dialler), answerer_(answerer), counterparts_(dialler.ports.size(), SIZE_MAX) {
    auto theirs = KindsOf(answerer);
    for (const auto& [kind, ours] : KindsOf(dialler)) FindCounterparts(ours, theirs[kind]);
  }

  Pairing Pair(Rail rail) const {
    const OfferedPort& a = dialler_.ports[rail.dialler];
    const OfferedPort& b = answerer_.ports[rail.answerer];
    return {.rail = rail,
            .gigabits = std::min(a.gigabits, b.gigabits),
            .faster_gigabits = std::max(a.gigabits, b.gigabits),
            .ethernet = a.ethernet,
            .same_fabric = a.fabric == b.fabric && a.fabric != kLinkLocalFabric,
            .counterparts = counterparts_[rail.dialler] == rail.answerer};
  }

  // Those within a fabric, and guesses only if they would be faster than all of those.
  Pairings Possible() const {
    std::vector<std::string> networks(answerer_.ports.size());
    std::ranges::transform(answerer_.ports, networks.begin(), NetworkOf);
    Pairings all;
    int64_t sure_gigabits = -1;
    for (size_t a = 0; a < dialler_.ports.size(); ++a) {
      const std::string network = NetworkOf(dialler_.ports[a]);
      for (size_t b = 0; b < networks.size(); ++b) {
        if (network != networks[b]) continue;
        const Pairing& pairing =
            all.emplace_back(Pair({static_cast<uint16_t>(a), static_cast<uint16_t>(b)}));
        if (pairing.same_fabric) sure_gigabits = std::max<int64_t>(sure_gigabits, pairing.gigabits);
      }
    }
    std::erase_if(all, [&](const Pairing& pairing) {
      return !pairing.same_fabric && pairing.gigabits <= sure_gigabits;
    });
    return all;
  }

  // The indices of those that share a transfer between two places, best first.
  std::vector<size_t> Best(const Pairings& among, const PlaceView& from,
                           const PlaceView& to) const {
    const bool named = dialler_.named || answerer_.named;
    const auto distance = [&](Rail rail) {
      if (dialler_.named && answerer_.named) return 0;
      // Squared, because the farther end sets the pace.
      const int ours = from.distance(rail.dialler);
      const int theirs = to.distance(rail.answerer);
      return ours * ours + theirs * theirs;
    };
    // A farther port is some other GPU's or worker's nearest, so only the user can add one.
    const auto merit = [&](const Pairing& pairing) {
      return std::pair(pairing.grade(), named ? 0 : distance(pairing.rail));
    };
    const auto order = [&](size_t index) {
      const Rail rail = among[index].rail;
      const size_t turns = named ? 0 : from.turn(rail.dialler) + to.turn(rail.answerer);
      return std::tuple(distance(rail), turns, rail.dialler, rail.answerer);
    };
    std::vector<size_t> tied;
    for (size_t i = 0; i < among.size(); ++i) {
      if (!tied.empty() && merit(among[i]) < merit(among[tied[0]])) tied.clear();
      if (tied.empty() || merit(among[i]) == merit(among[tied[0]])) tied.push_back(i);
    }
    const size_t most = named ? SIZE_MAX : std::max(std::min(dialler_.rails, answerer_.rails), 1U);
    std::vector<size_t> best;
    while (!tied.empty() && best.size() < most) {
      const Rail taken = among[best.emplace_back(std::ranges::min(tied, {}, order))].rail;
      std::erase_if(tied, [&](size_t i) {
        return among[i].rail.dialler == taken.dialler || among[i].rail.answerer == taken.answerer;
      });
    }
    return best;
  }

 private:
  // Its ports by network and speed, each set in order of name.
  static std::map<std::pair<std::string, uint32_t>, std::vector<size_t>> KindsOf(
      const PortOffer& offer) {
    std::map<std::pair<std::string, uint32_t>, std::vector<size_t>> kinds;
    for (size_t i = 0; i < offer.ports.size(); ++i)
      kinds[{NetworkOf(offer.ports[i]), offer.ports[i].gigabits}].push_back(i);
    for (auto& [kind, ports] : kinds) {
      std::ranges::stable_sort(ports, [&](size_t a, size_t b) {
        return PortNameIsBefore(offer.ports[a].name, offer.ports[b].name);
      });
    }
    return kinds;
  }

  // Positions tell only if the counts agree. Where a port is down, names may still tell.
  void FindCounterparts(const std::vector<size_t>& ours, const std::vector<size_t>& theirs) {
    for (size_t a = 0; a < ours.size(); ++a) {
      for (size_t b = 0; b < theirs.size(); ++b) {
        if (ours.size() == theirs.size()
                ? a == b
                : dialler_.ports[ours[a]].name == answerer_.ports[theirs[b]].name) {
          counterparts_[ours[a]] = theirs[b];
        }
      }
    }
  }

  const PortOffer& dialler_;
  const PortOffer& answerer_;
  std::vector<size_t> counterparts_;  // Of each of the dialler's ports.
};

std::vector<PlaceView> ViewsOf(const PortOffer& offer) {
  std::vector<PlaceView> views;
  for (uint32_t place = 0; place < std::max(1U, offer.places); ++place)
    views.emplace_back(offer, place);
  return views;
}

template <typename Predicate>
Pairings Those(Pairings pairings, Predicate wanted) {
  std::erase_if(pairings, [&](const Pairing& pairing) { return !wanted(pairing); });
  return pairings;
}

// On other ports at both ends, or failing that, at one.
Pairings OnOtherPorts(const Pairings& all, const std::vector<size_t>& taken) {
  const auto taken_ends = [&](const Pairing& pairing) {
    int ends = 0;
    for (size_t index : taken) {
      ends += (all[index].rail.dialler == pairing.rail.dialler) +
              (all[index].rail.answerer == pairing.rail.answerer);
    }
    return ends;
  };
  Pairings others = Those(all, [&](const Pairing& pairing) { return taken_ends(pairing) == 0; });
  if (!others.empty()) return others;
  return Those(all, [&](const Pairing& pairing) { return taken_ends(pairing) == 1; });
}

std::string DescribeFabrics(const PortOffer& offer) {
  std::vector<std::string> ports;
  ports.reserve(offer.ports.size());
  for (const OfferedPort& port : offer.ports) {
    ports.push_back(Printable(
        absl::StrCat(port.name, port.ethernet ? " on RoCE " : " on InfiniBand ", port.fabric)));
  }
  return ports.empty() ? "none" : ListNames(ports);
}

}  // namespace

absl::StatusOr<std::vector<Rail>> PlanRails(const PortOffer& dialler, const PortOffer& answerer,
                                            bool spares) {
  const Planner planner(dialler, answerer);
  const Pairings all = planner.Possible();
  if (all.empty()) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the two ends share no RDMA fabric (one has ", DescribeFabrics(dialler),
                 "; the other has ", DescribeFabrics(answerer), ")");
  }
  const std::vector<PlaceView> froms = ViewsOf(dialler);
  const std::vector<PlaceView> tos = ViewsOf(answerer);
  std::vector<Rail> rails;
  const auto add_best = [&](const Pairings& among, const PlaceView& from, const PlaceView& to) {
    for (size_t index : planner.Best(among, from, to)) {
      if (std::ranges::count(rails, among[index].rail) == 0) rails.push_back(among[index].rail);
    }
  };
  const auto add_best_for_all_places = [&](const Pairings& among) {
    for (const PlaceView& from : froms) {
      for (const PlaceView& to : tos) add_best(among, from, to);
    }
  };
  add_best_for_all_places(all);
  if (!std::ranges::all_of(all, &Pairing::same_fabric))
    add_best_for_all_places(Those(all, std::mem_fn(&Pairing::same_fabric)));
  if (!spares) return rails;
  for (const PlaceView& from : froms) {
    for (const PlaceView& to : tos)
      add_best(OnOtherPorts(all, planner.Best(all, from, to)), from, to);
  }
  // Separate planes can look like one fabric, and then only counterparts meet.
  add_best_for_all_places(Those(all, std::mem_fn(&Pairing::counterparts)));
  return rails;
}

std::vector<size_t> RailsBetween(const PortOffer& dialler, uint32_t dialler_place,
                                 const PortOffer& answerer, uint32_t answerer_place,
                                 const std::vector<Rail>& working) {
  const Planner planner(dialler, answerer);
  Pairings pairings(working.size());
  std::ranges::transform(working, pairings.begin(), [&](Rail rail) { return planner.Pair(rail); });
  return planner.Best(pairings, {dialler, dialler_place}, {answerer, answerer_place});
}

std::vector<size_t> PreferredPorts(const PortOffer& offer, uint32_t place) {
  const Planner planner(offer, offer);
  const Pairings all = planner.Possible();
  const PlaceView view(offer, place);
  std::vector<size_t> ports = planner.Best(all, view, view);
  for (size_t& index : ports) index = all[index].rail.dialler;
  return ports;
}

}  // namespace tensorferry
