// The part of rail_plan.h that one worker decides alone.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>

#include "absl/strings/str_join.h"

#include "base/config/launch.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/hardware/pci_topology.h"
#include "dataplane/hardware/port_turns.h"
#include "dataplane/hardware/rail_plan.h"

namespace tensorferry {
namespace {

std::string DescribeStates(const std::vector<RdmaPort>& ports) {
  return absl::StrJoin(ports, ", ", [](std::string* out, const RdmaPort& port) {
    absl::StrAppend(out, port.name(), " ", port.usable() ? "is ACTIVE" : port.WhyUnusable());
  });
}

absl::StatusOr<std::vector<RdmaPort>> UsablePorts(const std::vector<RdmaPort>& all,
                                                  const std::vector<std::string>& named) {
  if (all.empty()) return absl::NotFoundError("there is no RDMA device");
  std::vector<RdmaPort> ports = named.empty() ? all : std::vector<RdmaPort>();
  for (const std::string& name : named) {
    bool found = false;
    for (const RdmaPort& port : all) {
      if (name != port.device && name != port.name()) continue;
      found = true;
      if (std::ranges::count(ports, port.name(), &RdmaPort::name) == 0) ports.push_back(port);
    }
    if (!found)
      return Invalid("there is no RDMA device ", Quoted(name), " (", DescribeStates(all), ")");
  }
  if (std::ranges::none_of(ports, &RdmaPort::usable)) {
    return Error(absl::StatusCode::kUnavailable,
                 std::ranges::any_of(ports, &RdmaPort::active) ? "no RDMA port is usable ("
                                                               : "no RDMA port is active (",
                 DescribeStates(ports), ")");
  }
  std::erase_if(ports, [](const RdmaPort& port) { return !port.usable(); });
  return ports;
}

// Rotates each set of ports that are equally good for host memory.
void SpreadTies(PortOffer& offer, int local_rank) {
  std::map<std::tuple<bool, uint32_t, uint8_t>, std::vector<size_t>> ties;
  for (size_t i = 0; i < offer.ports.size(); ++i) {
    const PortOffer::Port& port = offer.ports[i];
    ties[{port.ethernet, port.gigabits, port.distances[0]}].push_back(i);
  }
  const std::vector<PortOffer::Port> by_name = offer.ports;
  for (const auto& [merit, tied] : ties) {
    const size_t first = FirstPortOf(std::max(0, local_rank), offer.rails, tied.size());
    for (size_t i = 0; i < tied.size(); ++i)
      offer.ports[tied[i]] = by_name[tied[(first + i) % tied.size()]];
  }
}

}  // namespace

int LocalRankForPorts() {
  const std::optional<Launch> launch = Launch::Read().value_or(std::nullopt);
  if (launch && launch->local_rank()) return *launch->local_rank();
  static std::atomic<uint16_t> earlier_workers = 0;
  return (launch ? launch->rank() % (1 << 16) : getpid()) + earlier_workers++;
}

absl::StatusOr<PortOffer> OfferPorts(const std::vector<RdmaPort>& all, const PortWishes& wishes,
                                     const std::filesystem::path& sysfs) {
  FERRY_ASSIGN_OR_RETURN(const std::vector<RdmaPort> usable, UsablePorts(all, wishes.named));
  std::vector<PciPlace> places = {{.chain = {}, .numa_node = wishes.numa_node}};
  for (const std::string& gpu : wishes.gpus) places.push_back(PlaceOfGpu(gpu, sysfs));
  // Each port that is opened costs memory, and registrations of its own.
  if (wishes.gpus.size() == 1) places[0] = places[1];

  PortOffer offer{.ports = {},
                  .places = static_cast<uint32_t>(places.size()),
                  .rails = static_cast<uint32_t>(std::max(1, wishes.rails)),
                  .named = !wishes.named.empty()};
  for (const RdmaPort& port : usable) {
    const PciPlace card =
        wishes.gpus.empty() ? PciPlace{{}, port.numa_node} : PlaceOfPort(port, sysfs);
    PortOffer::Port& offered = offer.ports.emplace_back(PortOffer::Port{
        port.name(), port.fabric, port.ethernet(), static_cast<uint32_t>(port.gigabits)});
    for (const PciPlace& place : places)
      offered.distances.push_back(static_cast<uint8_t>(DistanceBetween(place, card)));
  }
  if (!offer.named) SpreadTies(offer, wishes.local_rank);
  return offer;
}

}  // namespace tensorferry
