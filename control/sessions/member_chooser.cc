#include "control/sessions/member_chooser.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"

namespace tensorferry {
namespace {

v1::StoredMember MemberOf(const WorkerRegistry::Entry& entry, const std::string& name,
                          const DeviceFilters& filters) {
  v1::StoredMember stored;
  stored.set_key(entry.key);
  *stored.mutable_ops() = entry.ops;
  *stored.mutable_devices() = entry.worker.devices();
  stored.mutable_member()->set_name(name);
  *stored.mutable_member()->mutable_worker() = filters.Select(entry.worker, name);
  return stored;
}

bool HasDevices(const v1::StoredMember& stored) {
  return stored.member().worker().devices_size() > 0;
}

}  // namespace

const std::string& MemberChooser::NameOf(const v1::Worker& worker) const {
  const std::string* name = &worker.name();
  for (const v1::ClusterTask& task : config_.cluster()) {
    if (task.worker() == worker.name()) return task.name();
    if (std::count(task.addresses().begin(), task.addresses().end(), worker.address()) > 0) {
      name = &task.name();
    }
  }
  return *name;
}

absl::StatusOr<std::vector<v1::StoredMember>> MemberChooser::InitialMembers(
    v1::SessionConfig& resolved) const {
  const DeviceFilters filters = *DeviceFilters::Parse(config_.filters());
  if (config_.cluster().empty()) return Matching(filters);

  absl::flat_hash_map<std::string, const WorkerRegistry::Entry*> registered;
  for (const WorkerRegistry::Entry* entry : registry_.List()) {
    registered[entry->worker.name()] = registered[entry->worker.address()] = entry;
  }
  std::vector<v1::StoredMember> members;
  std::vector<std::string> absent;
  for (v1::ClusterTask& task : *resolved.mutable_cluster()) {
    auto found = task.worker().empty() ? registered.end() : registered.find(task.worker());
    for (const std::string& address : task.addresses()) {
      if (found == registered.end()) found = registered.find(address);
    }
    if (found == registered.end()) {
      const std::string& where = task.worker().empty() ? task.addresses(0) : task.worker();
      absent.push_back(absl::StrCat(task.name(), " (", Printable(where), ")"));
      continue;
    }
    task.set_worker(found->second->worker.name());
    members.push_back(MemberOf(*found->second, task.name(), filters));
  }
  FERRY_RETURN_IF_ERROR(CheckSessionConfig(resolved));  // A name and an address of one worker.
  if (!absent.empty()) return absl::NotFoundError(ListNames(absent));
  std::erase_if(members, std::not_fn(HasDevices));
  return members;
}

std::vector<v1::StoredMember> MemberChooser::Matching(const DeviceFilters& filters) const {
  std::vector<v1::StoredMember> members;
  for (const WorkerRegistry::Entry* entry : registry_.List()) {
    if (entry->lame_duck || entry->dismissed) continue;
    v1::StoredMember member = MemberOf(*entry, NameOf(entry->worker), filters);
    if (HasDevices(member)) members.push_back(std::move(member));
  }
  return members;
}

v1::StoredMember MemberChooser::Joining(const WorkerRegistry::Entry& entry) const {
  const std::string& name = NameOf(entry.worker);
  v1::StoredMember member = MemberOf(entry, name, *DeviceFilters::Parse(config_.filters()));
  return HasDevices(member) ? member : MemberOf(entry, name, {});
}

}  // namespace tensorferry
