#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "control/sessions/placed_graph.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {

// Finds devices for nodes among a session's members. It lives for one request to the master.
class DeviceChooser {
 public:
  // A member of the session.
  struct Host {
    const std::string& name() const { return member->name(); }
    // Null if it has no such op.
    const v1::OpSignature* FindOp(const std::string& op) const;

    const v1::Member* member;
    const OpSignatures* ops;
    WorkerName worker;
    std::vector<DeviceId> devices;  // The CPU comes first.
  };

  struct Placement {
    std::string device_name() const { return ToString(device); }
    friend bool operator==(const Placement&, const Placement&) = default;

    const Host* host = nullptr;
    DeviceId device;
  };

  explicit DeviceChooser(const GraphRules::Hosts& hosts);

  // Picks a device that matches the node's and can run its op: `preferred`, or else another on the
  // same worker, or else the first by name.
  absl::StatusOr<Placement> Choose(const v1::Node& node, const std::optional<Placement>& preferred);
  // nullopt if the node's worker has left the session, or came back without the device or the op.
  std::optional<Placement> PlacementOf(const v1::PlacedNode& placed);
  // Null if it is not a member.
  const Host* FindHost(const std::string& name) const;

 private:
  absl::StatusOr<const DeviceName*> Parse(const std::string& device);
  static bool Fits(const Placement& placement, const DeviceName& wanted, const std::string& op);
  static std::optional<Placement> FirstOn(const Host& host, const DeviceName& wanted,
                                          const std::string& op);
  absl::Status ExplainNoPlacement(const v1::Node& node, const DeviceName& wanted) const;

  std::vector<Host> hosts_;  // In order of name.
  absl::flat_hash_map<std::string, const Host*> by_name_;
  std::map<std::string, DeviceName> parsed_;
  std::map<std::pair<std::string, std::string>, Placement> first_fit_;  // By device and op.
};

}  // namespace tensorferry
