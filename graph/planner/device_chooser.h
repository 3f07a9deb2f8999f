#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "control/sessions/placed_graph.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {

// Finds devices for nodes among a session's members.
class DeviceChooser {
 public:
  struct Host {
    const std::string& name() const { return member->name(); }
    // Null if it has no such op.
    const v1::OpSignature* FindOp(const std::string& op) const;

    const v1::Member* member;
    const OpSignatures* ops;
    WorkerName worker;
    std::vector<DeviceId> devices;  // The host's memory first.
  };

  struct Spot {
    std::string device_name() const { return ToString(device); }
    friend bool operator==(const Spot&, const Spot&) = default;

    const Host* host = nullptr;
    DeviceId device;
  };

  explicit DeviceChooser(const GraphRules::Hosts& hosts);

  // Of the devices that match the node's and can run its op: `preferred`, or else another of that
  // worker's, or else the first by name.
  absl::StatusOr<Spot> Choose(const v1::Node& node, const std::optional<Spot>& preferred);
  // Nothing if its worker has left the session, or is back without the device or the op.
  std::optional<Spot> SpotOf(const v1::PlacedNode& placed);
  // Null if it is not a member.
  const Host* FindHost(const std::string& name) const;

 private:
  absl::StatusOr<const DeviceName*> Parse(const std::string& device);
  static bool Fits(const Spot& spot, const DeviceName& wanted, const std::string& op);
  static std::optional<Spot> FirstOn(const Host& host, const DeviceName& wanted,
                                     const std::string& op);
  absl::Status ExplainNoSpot(const v1::Node& node, const DeviceName& wanted) const;

  std::vector<Host> hosts_;  // In order of name.
  absl::flat_hash_map<std::string, const Host*> by_name_;
  std::map<std::string, DeviceName> parsed_;
  std::map<std::pair<std::string, std::string>, Spot> first_;  // By device and op.
};

}  // namespace tensorferry
