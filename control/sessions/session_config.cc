#include "control/sessions/session_config.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_map.h"

#include "base/net/network.h"

namespace tensorferry {
namespace {

absl::StatusOr<v1::ClusterTask> MakeTask(const std::string& name, const std::string& holder) {
  v1::ClusterTask task;
  FERRY_ASSIGN_OR_RETURN(const WorkerName parsed, WorkerName::Parse(name));
  task.set_name(parsed.ToString());
  if (const absl::StatusOr<WorkerName> worker = WorkerName::Parse(holder); worker.ok()) {
    task.set_worker(worker->ToString());
    return task;
  }
  const absl::StatusOr<HostPort> address = HostPort::Parse(holder, 0);
  if (!address.ok() || address->port == 0) {
    return Invalid(Quoted(holder), " is neither HOST:PORT nor a worker's name");
  }
  task.add_addresses(address->ToString());
  const std::string numeric = Resolve(*address).value_or(*address).ToString();
  if (numeric != task.addresses(0)) task.add_addresses(numeric);
  return task;
}

}  // namespace

absl::Status CheckName(const char* what, std::string_view name, size_t longest) {
  if (!name.empty() && name.size() <= longest && IsUtf8(name)) return absl::OkStatus();
  return Invalid("a ", what, "'s name is 1 to ", longest, " bytes of UTF-8, unlike ", Quoted(name));
}

absl::Status CheckSessionConfig(const v1::SessionConfig& config) {
  FERRY_RETURN_IF_ERROR(DeviceFilters::Parse(config.filters()).status());
  FERRY_RETURN_IF_ERROR(CheckCount("names in the cluster", config.cluster_size(), kMaxWorkers));
  std::set<WorkerName> names;
  absl::flat_hash_map<std::string, std::string> name_by_holder;
  for (const v1::ClusterTask& task : config.cluster()) {
    FERRY_ASSIGN_OR_RETURN(const WorkerName name, WorkerName::Parse(task.name()));
    if (name.ToString() != task.name()) return Invalid(Quoted(task.name()), " is not in full");
    if (!names.insert(name).second) return Invalid("the cluster names ", task.name(), " twice");
    std::vector<std::string> holders(task.addresses().begin(), task.addresses().end());
    if (!task.worker().empty()) holders.push_back(task.worker());
    if (holders.empty()) return Invalid("the cluster gives ", task.name(), " no address");
    for (const std::string& holder : holders) {
      const auto [other, is_new] = name_by_holder.emplace(holder, task.name());
      if (is_new) continue;
      return Invalid("the cluster gives ", Quoted(holder), " to both ", other->second, " and ",
                     task.name());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::SessionConfig> MakeSessionConfig(const SessionOptions& options) {
  FERRY_RETURN_IF_ERROR(DeviceFilters::Parse(options.filters).status());
  v1::SessionConfig config;
  config.mutable_filters()->Add(options.filters.begin(), options.filters.end());
  config.set_isolated(options.isolated);
  config.set_fail_fast(options.fail_fast);
  if (options.lease) {
    config.set_lease_ms(absl::ToInt64Milliseconds(*options.lease));
    if (config.lease_ms() <= 0) return Invalid("a session's lease must be at least 1 ms");
  }
  for (const auto& [name, holder] : options.cluster) {
    absl::StatusOr<v1::ClusterTask> task = MakeTask(name, holder);
    if (!task.ok()) return WithContext("bad cluster definition", task.status());
    *config.add_cluster() = *std::move(task);
  }
  FERRY_RETURN_IF_ERROR(CheckSessionConfig(config));
  return config;
}

absl::Status DeviceFilters::Add(const std::string& text) {
  const absl::StatusOr<DeviceName> filter = DeviceName::Parse(text);
  if (filter.ok()) filters_.push_back(*filter);
  return WithContext("bad device filter", filter.status());
}

v1::Worker DeviceFilters::Select(const v1::Worker& worker, const std::string& name) const {
  if (empty()) return worker;
  v1::Worker selected = worker;
  selected.clear_devices();
  for (const std::string& device : worker.devices()) {
    const absl::StatusOr<DeviceName> full = DeviceName::Parse(name + device);
    const auto matches = [&](const DeviceName& filter) { return filter.Matches(*full); };
    if (full.ok() && std::ranges::any_of(filters_, matches)) {
      selected.add_devices(device);
    }
  }
  return selected;
}

}  // namespace tensorferry
