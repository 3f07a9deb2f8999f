#include "graph/planner/device_chooser.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

const v1::OpSignature* DeviceChooser::Host::FindOp(const std::string& op) const {
  if (const std::optional<Builtin> builtin = FindBuiltin(op)) return &SignatureOf(*builtin);
  const auto found =
      std::find_if(ops->begin(), ops->end(), [&](const auto& each) { return each.name() == op; });
  return found == ops->end() || found->kind() != v1::OpSignature::KERNEL ? nullptr : &*found;
}

DeviceChooser::DeviceChooser(const GraphRules::Hosts& hosts) {
  for (const auto& [member, ops] : hosts) {
    hosts_.push_back({member, ops, WorkerName::Parse(member->name()).value_or(WorkerName()),
                      ParseDeviceIds(member->worker().devices())});
  }
  std::sort(hosts_.begin(), hosts_.end(),
            [](const Host& a, const Host& b) { return a.worker < b.worker; });
  for (const Host& host : hosts_) by_name_[host.name()] = &host;
}

const DeviceChooser::Host* DeviceChooser::FindHost(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

absl::StatusOr<const DeviceName*> DeviceChooser::Parse(const std::string& device) {
  if (const auto found = parsed_.find(device); found != parsed_.end()) return &found->second;
  FERRY_ASSIGN_OR_RETURN(DeviceName name,
                         device.empty() ? DeviceName() : DeviceName::Parse(device));
  return &(parsed_[device] = std::move(name));
}

bool DeviceChooser::Fits(const Placement& placement, const DeviceName& wanted,
                         const std::string& op) {
  const v1::OpSignature* signature = placement.host->FindOp(op);
  return signature != nullptr && RunsOn(*signature, placement.device) &&
         wanted.Matches(DeviceName::Of(placement.host->worker, placement.device));
}

std::optional<DeviceChooser::Placement> DeviceChooser::FirstOn(const Host& host,
                                                               const DeviceName& wanted,
                                                               const std::string& op) {
  for (DeviceId device : host.devices) {
    if (Fits({&host, device}, wanted, op)) return Placement{&host, device};
  }
  return std::nullopt;
}

absl::StatusOr<DeviceChooser::Placement> DeviceChooser::Choose(
    const v1::Node& node, const std::optional<Placement>& preferred) {
  FERRY_ASSIGN_OR_RETURN(const DeviceName* wanted, Parse(node.device()));
  if (preferred) {
    if (Fits(*preferred, *wanted, node.op())) return *preferred;
    if (const auto placement = FirstOn(*preferred->host, *wanted, node.op())) return *placement;
  }
  const std::pair key(node.device(), node.op());
  if (const auto known = first_fit_.find(key); known != first_fit_.end()) return known->second;
  for (const Host& host : hosts_) {
    if (const auto placement = FirstOn(host, *wanted, node.op()))
      return first_fit_[key] = *placement;
  }
  return ExplainNoPlacement(node, *wanted);
}

std::optional<DeviceChooser::Placement> DeviceChooser::PlacementOf(const v1::PlacedNode& placed) {
  const Host* host = FindHost(placed.worker());
  const absl::StatusOr<const DeviceName*> device = Parse(placed.device());
  if (host == nullptr || !device.ok()) return std::nullopt;
  return FirstOn(*host, **device, placed.node().op());
}

absl::Status DeviceChooser::ExplainNoPlacement(const v1::Node& node,
                                               const DeviceName& wanted) const {
  std::vector<std::string> devices;
  std::vector<std::string> able;
  bool matches = false;
  for (const Host& host : hosts_) {
    for (DeviceId device : host.devices) {
      devices.push_back(host.name() + ToString(device));
      if (Fits({&host, device}, {}, node.op())) able.push_back(devices.back());
      matches |= wanted.Matches(DeviceName::Of(host.worker, device));
    }
  }
  if (devices.empty()) return Invalid("the session has no members to place it on");
  if (able.empty()) return Invalid("no device of the session has the op ", Quoted(node.op()));
  if (!matches) {
    return Invalid("no device of the session matches ", Quoted(node.device()), "; it has ",
                   ListNames(devices));
  }
  return Invalid("no device that matches ", Quoted(node.device()), " has the op ",
                 Quoted(node.op()), ", which runs on ", ListNames(able));
}

}  // namespace tensorferry
