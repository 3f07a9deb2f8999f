// Which RDMA ports of two workers are paired on their link, and which pairs each transfer takes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "dataplane/hardware/rdma_ports.h"

namespace tensorferry {

// What a worker tells a peer of its ports. A *place* is where a transfer's memory is: place 0 is
// host memory, and the worker's GPUs follow.
struct PortOffer {
  struct Port {
    std::string name;    // "mlx5_0:1"
    std::string fabric;  // As RdmaPort::fabric.
    bool ethernet = false;
    uint32_t gigabits = 0;
    std::vector<uint8_t> distances = {};  // From each place. Lower is nearer.
  };

  std::vector<Port> ports;  // Of equally good ones, the earlier is preferred.
  uint32_t places = 1;
  uint32_t rails = 2;  // The most ports for one transfer.
  bool named = false;  // The user chose the ports, so all of them serve every place.
};

// What decides a worker's offer.
struct PortWishes {
  std::vector<std::string> named = {};  // Each as "mlx5_0" or "mlx5_0:1".
  int rails = 2;
  int numa_node = -1;
  std::vector<std::string> gpus = {};  // The PCI addresses of places 1 and up.
  int local_rank = 0;                  // Workers of one host that differ in it prefer other ports.
};

// The launcher's local rank, or else a number that is likely to differ among a host's workers.
int LocalRankForPorts();

// The usable ones of `all`. An error says why there is none.
absl::StatusOr<PortOffer> OfferPorts(const std::vector<RdmaPort>& all, const PortWishes& wishes,
                                     const std::filesystem::path& sysfs = "/sys");

// A pair of ports, by their indices in the offers of the end that dialled and the one that
// answered. Both ends compute the same rails.
struct Rail {
  uint16_t dialler = 0;
  uint16_t answerer = 0;

  friend bool operator==(const Rail&, const Rail&) = default;
};

// The rails to probe: the best for every two places, and with `spares` also the next best on other
// ports. Where the best only guess at a route, the best within a shared fabric are there too.
// Those for host memory come first. An error says why no two ports can meet.
absl::StatusOr<std::vector<Rail>> PlanRails(const PortOffer& dialler, const PortOffer& answerer,
                                            bool spares);

// The indices in `working`, which is some of PlanRails' result and not empty, of the rails that
// share a transfer between those places. There is at least one.
std::vector<size_t> RailsBetween(const PortOffer& dialler, uint32_t dialler_place,
                                 const PortOffer& answerer, uint32_t answerer_place,
                                 const std::vector<Rail>& working);

// The indices of the ports that `place` takes with a peer like this worker.
std::vector<size_t> PreferredPorts(const PortOffer& offer, uint32_t place);

}  // namespace tensorferry
