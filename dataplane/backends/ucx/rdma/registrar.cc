#include "dataplane/backends/ucx/rdma/registrar.h"

#include <algorithm>
#include <bit>

#include "base/status.h"
#include "dataplane/transfer/payload_regions.h"

namespace tensorferry {
namespace {

void AppendNumber(std::string& key, size_t number) {
  const auto field = static_cast<uint32_t>(number);
  key.append(reinterpret_cast<const char*>(&field), sizeof(field));
}

}  // namespace

void RailRegistrar::SetPorts(std::vector<Ports> by_place) {
  ports_ = std::move(by_place);
  size_t most_ports = 1;
  for (const Ports& ports : ports_) {
    most_ports = std::max(most_ports, ports.size());
    for (const auto& [index, port] : ports) caches_ &= port->context()->caches();
  }
  // Several grants are open on each link, and older UCX registers what it reads into again.
  const uint64_t share = setup_.locked_memory_limit.value_or(UINT64_MAX) / 64 / most_ports;
  max_region_size_ = std::bit_floor(std::min<uint64_t>(kMaxRegionSize, share));
}

uint32_t RailRegistrar::PlaceOf(const Gpu* gpu) {
  if (gpu == nullptr) return 0;
  const auto found = std::ranges::find(setup_.gpus, gpu);
  if (found != setup_.gpus.end()) return 1 + (found - setup_.gpus.begin());
  met_other_gpu_ = true;
  setup_.on_other_gpu(*gpu);
  return 0;
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> RailRegistrar::OnPorts(
    std::shared_ptr<PortRegions> memory) {
  auto region = std::make_shared<RailRegion>();
  region->range = memory->range();
  region->gpu = memory->gpu();
  region->place = PlaceOf(region->gpu);
  AppendNumber(region->key, region->place);
  for (const auto& [index, port] : ports_[region->place]) {
    FERRY_ASSIGN_OR_RETURN(const PortMemory* registered, memory->On(*port));
    region->by_port.resize(index);
    region->by_port.push_back(registered);
    AppendNumber(region->key, index);
    AppendNumber(region->key, registered->key.size());
    region->key += registered->key;
  }
  region->owner = std::move(memory);
  return region;
}

std::shared_ptr<MemoryRegion> RailRegistrar::FindRegistered(const std::byte* address) {
  std::shared_ptr<PortRegions> memory = setup_.user_regions->Find(address);
  return memory == nullptr ? nullptr : OnPorts(std::move(memory)).value_or(nullptr);
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> RailRegistrar::Register(MutableBytes wanted) {
  setup_.user_regions->NoteTransfer();
  return OnPorts(std::make_shared<PortRegions>(wanted, nullptr));
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> RailRegistrar::RegisterOnGpu(
    Gpu& gpu, const GpuAllocation& allocation, MutableBytes wanted) {
  if (auto memory = setup_.user_regions->Find(allocation)) return OnPorts(std::move(memory));
  ForgetEarlierAllocations(allocation);
  setup_.user_regions->NoteTransfer();
  return OnPorts(std::make_shared<PortRegions>(wanted, &gpu));
}

}  // namespace tensorferry
