#include "dataplane/backends/ucx/rdma/worker_ports.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/memory_events.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

// Reading sysfs for each of a thousand links would take seconds.
constexpr Nanos kOfferLifetime = std::chrono::milliseconds(100);
constexpr Nanos kRetryPortAfter = std::chrono::seconds(30);
// Under a limit, each port takes this much locked memory for its queues and open grants.
constexpr uint64_t kLockedMemoryPerRail = 64 << 20;
constexpr int kMaxOfferedPorts = 256;
constexpr int kMaxOfferedGpus = 64;

// Removes the ports that UCX_NET_DEVICES rules out, and returns those that it chooses.
absl::StatusOr<std::vector<std::string>> ApplyUcxNetDevices(const std::string& variable,
                                                            std::vector<RdmaPort>& ports) {
  std::vector<std::string> names(ports.size());
  std::ranges::transform(ports, names.begin(), &RdmaPort::name);
  const std::optional<std::vector<std::string>> allowed = UcxNetDevicesAmong(names, variable);
  if (!allowed || ports.empty()) return std::vector<std::string>();
  if (allowed->empty()) {
    return Error(absl::StatusCode::kFailedPrecondition, "UCX_NET_DEVICES=", Printable(variable),
                 " names no RDMA device");
  }
  std::erase_if(
      ports, [&](const RdmaPort& port) { return std::ranges::count(*allowed, port.name()) == 0; });
  // A list of what to leave out chooses nothing.
  return variable.starts_with('^') ? std::vector<std::string>() : *allowed;
}

}  // namespace

absl::StatusOr<PortOffer> ParseOffer(const v1::RdmaOffer& offer) {
  if (offer.ports().empty()) return absl::UnavailableError(offer.why_none());
  PortOffer parsed{{}, 1U + offer.gpus_size(), offer.rails(), offer.named()};
  bool valid = offer.ports_size() <= kMaxOfferedPorts && offer.gpus_size() <= kMaxOfferedGpus;
  for (const v1::RdmaOffer::Port& port : offer.ports()) {
    valid &= port.distances().size() == parsed.places;
    parsed.ports.push_back({Printable(port.name()),
                            Printable(port.fabric()),
                            port.ethernet(),
                            port.gigabits(),
                            {port.distances().begin(), port.distances().end()}});
  }
  if (!valid) return absl::DataLossError("the list of ports is damaged or too long");
  return parsed;
}

WorkerPorts::WorkerPorts(RdmaOptions options, const DeviceManager* devices, bool gpudirect)
    : options_(std::move(options)),
      gpus_(devices != nullptr ? devices->gpus() : std::vector<Gpu*>()),
      gpudirect_(gpudirect) {
  if (const Gpu* likeliest = gpus_.empty() ? nullptr : devices->LikeliestGpu())
    NoteInUse(*likeliest);
  for (const Gpu* gpu : gpus_) {
    if (gpudirect_ && gpu->in_use()) NoteInUse(*gpu);
  }
}

int WorkerPorts::NumaNodeOf(const PortContext& port) {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find(listed_, port.name(), &RdmaPort::name);
  return found == listed_.end() ? -1 : found->numa_node;
}

void WorkerPorts::NoteInUse(const Gpu& gpu) {
  const uint32_t index = std::ranges::find(gpus_, &gpu) - gpus_.begin();
  const MutexLock lock(mutex_);
  if (index == gpus_.size() || std::ranges::count(in_use_, index) > 0) return;
  in_use_.push_back(index);
  offer_expires_ = Instant();
}

std::vector<const Gpu*> WorkerPorts::GpusOf(const v1::RdmaOffer& offer) const {
  std::vector<const Gpu*> gpus;
  for (const uint32_t index : offer.gpus()) gpus.push_back(gpus_[index]);
  return gpus;
}

absl::StatusOr<v1::RdmaOffer> WorkerPorts::Offer() {
  const MutexLock lock(mutex_);
  if (Now() >= offer_expires_) {
    offer_ = Survey();
    offer_expires_ = Now() + kOfferLifetime;
  }
  return offer_;
}

absl::StatusOr<v1::RdmaOffer> WorkerPorts::Survey() {
  std::vector<RdmaPort> all = listed_ = ListRdmaPorts(options_.gid_index);
  const std::optional<uint64_t> limit = LockedMemoryLimit();
  const auto rails = static_cast<int>(
      std::min<uint64_t>(options_.rails, limit.value_or(UINT64_MAX) / kLockedMemoryPerRail));
  PortWishes wishes{options_.devices, rails, numa_node_, {}, local_rank_};
  if (wishes.named.empty()) {
    FERRY_ASSIGN_OR_RETURN(wishes.named, ApplyUcxNetDevices(net_devices_, all));
  }
  for (const uint32_t index : in_use_) wishes.gpus.push_back(gpus_[index]->pci_address());
  FERRY_ASSIGN_OR_RETURN(const PortOffer planned, OfferPorts(all, wishes));
  FERRY_RETURN_IF_ERROR(CheckLockedMemory(limit));

  std::erase_if(failed_, [](const auto& entry) { return entry.second.until < Now(); });
  v1::RdmaOffer offer;
  for (const PortOffer::Port& port : planned.ports) {
    if (failed_.contains(port.name)) continue;
    v1::RdmaOffer::Port& offered = *offer.add_ports();
    offered.set_name(port.name);
    offered.set_fabric(port.fabric);
    offered.set_ethernet(port.ethernet);
    offered.set_gigabits(port.gigabits);
    offered.set_distances(std::string(port.distances.begin(), port.distances.end()));
  }
  if (offer.ports().empty()) return failed_.begin()->second.status;
  offer.mutable_gpus()->Add(in_use_.begin(), in_use_.end());
  offer.set_rails(planned.rails);
  offer.set_named(planned.named);
  offer.set_lacks_port(std::ranges::any_of(open_, [&](const auto& entry) {
    return std::ranges::count(offer.ports(), entry.first, &v1::RdmaOffer::Port::name) == 0;
  }));
  return offer;
}

absl::StatusOr<std::shared_ptr<PortContext>> WorkerPorts::Open(const std::string& name) {
  PortSetup setup{.port = name, .options = options_, .gpudirect = gpudirect_};
  {
    const MutexLock lock(mutex_);
    if (const auto found = open_.find(name); found != open_.end()) return found->second;
    const auto port = std::ranges::find(listed_, name, &RdmaPort::name);
    if (port == listed_.end()) return Error(absl::StatusCode::kUnavailable, name, " is gone");
    setup.ethernet = port->ethernet();
    setup.needed_gid_index = port->needed_gid_index;
    setup.ports_sharing_limit = std::ranges::count_if(listed_, &RdmaPort::usable);
  }
  setup.locked_memory_limit = LockedMemoryLimit();
  setup.version = LoadedUcxVersion();
  setup.sees_unmapping = UcxSeesUnmapping();
  // This is slow, and a user's thread must not hold up the engine's.
  const absl::StatusOr<std::shared_ptr<PortContext>> opened =
      PortContext::Open(setup, gpudirect_ ? gpus_[0] : nullptr);
  const MutexLock lock(mutex_);
  if (opened.ok()) return open_.try_emplace(name, *opened).first->second;
  offer_expires_ = Instant();
  return (failed_[name] = {WithContext(name, opened.status()), Now() + kRetryPortAfter}).status;
}

absl::StatusOr<std::vector<std::shared_ptr<PortContext>>> WorkerPorts::OpenPreferred(
    const Gpu* gpu) {
  if (gpu != nullptr) NoteInUse(*gpu);
  // Each port that fails leaves the offer, and the next best takes its turn.
  for (int attempt = 0;; ++attempt) {
    FERRY_ASSIGN_OR_RETURN(const v1::RdmaOffer offered, Offer());
    FERRY_ASSIGN_OR_RETURN(const PortOffer offer, ParseOffer(offered));
    const std::vector<const Gpu*> gpus = GpusOf(offered);
    const auto found = std::ranges::find(gpus, gpu);
    std::vector<std::shared_ptr<PortContext>> ports;
    absl::Status status;
    for (size_t index :
         PreferredPorts(offer, found == gpus.end() ? 0 : 1 + (found - gpus.begin()))) {
      absl::StatusOr<std::shared_ptr<PortContext>> port = Open(offer.ports[index].name);
      port.ok() ? ports.push_back(*std::move(port)) : status.Update(port.status());
    }
    if (status.ok()) return ports;
    if (attempt == kMaxOfferedPorts) return status;
  }
}

}  // namespace tensorferry
