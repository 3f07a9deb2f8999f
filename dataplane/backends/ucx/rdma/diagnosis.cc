#include "dataplane/backends/ucx/rdma/diagnosis.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

#include "base/text.h"
#include "dataplane/backends/ucx/context.h"
#include "dataplane/backends/ucx/memory_events.h"
#include "dataplane/backends/ucx/route_diagnosis.h"
#include "dataplane/hardware/rdma_mtu.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

bool HasCuda() {
  const auto context =
      UcxContext::Create({{"TLS", "self,cuda_copy", UcxSetting::Strength::kDerived}});
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  return context.ok() && ucp_context_query((*context)->get(), &attributes) == UCS_OK &&
         (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
}

bool HasUsablePort(const HostSurvey& host) {
  return std::ranges::any_of(host.ports, &RdmaPort::usable);
}

void CheckUcx(const HostSurvey& host, std::vector<Finding>& findings) {
  const bool cuda = HasCuda();
  Finding finding{"UCX",
                  absl::StrCat(ucp_get_version_string(), cuda ? ", with" : ", without", " CUDA",
                               UcxSeesUnmapping() ? "" : ", without memory events")};
  const bool rdma = HasUsablePort(host);
  if (rdma && !host.gpus.empty() && !(cuda && LoadedUcxVersion() >= kUcxWithNewProtocols)) {
    finding.remedy =
        "GPUDirect needs UCX 1.16 or later, built with CUDA; choose one with LD_LIBRARY_PATH or "
        "-DUCX_ROOT";
  } else if (rdma && !UcxSeesUnmapping()) {
    finding.remedy =
        "every transfer registers its memory anew; unset UCX_MEM_EVENTS, or register buffers "
        "yourself";
  }
  findings.push_back(std::move(finding));
}

const char* RemedyFor(RdmaPort::Obstacle obstacle) {
  using enum RdmaPort::Obstacle;
  switch (obstacle) {
    case kNoDeviceNode:
      return "`modprobe ib_uverbs`; a container needs that device, and a pod an RDMA resource";
    case kNoAccess:
      return "make it readable and writable for this user, as rdma-core's udev rules do";
    case kNoGid:
      return "check the GID index; for RoCE, a pod needs an interface of its own on the card";
    case kNoPartition:
      return "check UCX_IB_PKEY, and the subnet manager's partitions";
    default:
      return "Tensorferry cannot use this kind of card, and takes TCP between hosts";
  }
}

std::string RemedyFor(const RdmaPort& port, std::optional<int> mtu) {
  if (port.state == "INIT") return "start a subnet manager, such as opensm, on the fabric";
  if (!port.active())
    return "check its cable and switch port, and that its network interface is up";
  if (port.fabric == kLinkLocalFabric) {
    return absl::StrCat("its GID is link-local; give ", port.interface,
                        " an address, since one on lo does not serve RoCE");
  }
  if (port.ethernet() && mtu.value_or(4096) < 4096) {
    return "set an MTU of 4200 or more on its network interface and the switches";
  }
  return "";
}

void CheckPorts(const HostSurvey& host, std::vector<Finding>& findings) {
  if (host.ports.empty()) {
    findings.push_back(
        {"RDMA", "no device",
         "if this host has a card, install rdma-core; a container needs /dev/infiniband"});
  }
  for (const RdmaPort& port : host.ports) {
    if (port.obstacle != RdmaPort::Obstacle::kNone) {
      // A pod sees all of its host's cards, and is meant to use only its own.
      findings.push_back({"RDMA", absl::StrCat(port.name(), " ", port.WhyUnusable()),
                          HasUsablePort(host) ? "" : RemedyFor(port.obstacle)});
      continue;
    }
    const std::optional<int> mtu = host.is_this_host ? ActiveMtu(port) : std::nullopt;
    findings.push_back(
        {"RDMA",
         absl::StrFormat("%s %s, %g Gbit/s, %s, MTU %s, NUMA node %s", port.name(), port.state,
                         port.gigabits, port.link_layer, mtu ? absl::StrCat(*mtu) : "unknown",
                         port.numa_node >= 0 ? absl::StrCat(port.numa_node) : "unknown"),
         RemedyFor(port, mtu)});
  }
}

void ListFabrics(const HostSurvey& host, std::vector<Finding>& findings) {
  std::map<std::string, std::vector<std::string>> fabrics;
  for (const RdmaPort& port : host.ports) {
    if (port.usable())
      fabrics[(port.ethernet() ? "RoCE " : "InfiniBand ") + port.fabric].push_back(port.name());
  }
  for (const auto& [fabric, ports] : fabrics)
    findings.push_back({"Fabric", absl::StrCat(fabric, ": ", absl::StrJoin(ports, ", "))});
}

void CheckLockedMemoryLimit(const HostSurvey& host, std::vector<Finding>& findings) {
  if (!host.is_this_host) return;
  const std::optional<uint64_t> limit = host.locked_memory_limit;
  findings.push_back({"Locked memory", limit ? FormatByteSize(*limit) : "unlimited",
                      IsTight(limit) && HasUsablePort(host)
                          ? "`ulimit -l unlimited`; in a container, add the capability IPC_LOCK"
                          : ""});
}

void CheckGpus(const HostSurvey& host, std::vector<Finding>& findings) {
  if (host.gpus.empty()) return findings.push_back({"GPU", "none"});
  for (const PciGpu& gpu : host.gpus) {
    Finding& finding = findings.emplace_back(Finding{"GPU", gpu.pci_address});
    if (gpu.nearest_port.empty()) continue;
    absl::StrAppend(&finding.fact, ", nearest to ", gpu.nearest_port, " ", Describe(gpu.distance));
    if (gpu.distance >= PciDistance::kSameNumaNode)
      finding.remedy = "bring up a port on its PCI switch, if it has one";
  }
  if (host.gpu_driver.empty())
    return findings.push_back({"GPU driver", "not loaded", "install NVIDIA's driver"});
  findings.push_back({"GPU driver", host.gpu_driver});
  const bool dmabuf = host.dmabuf && LoadedUcxVersion() >= UcxVersion{1, 14};
  findings.push_back({"GPUDirect",
                      host.peermem ? "peermem"
                      : dmabuf     ? "dmabuf"
                                   : "neither peermem nor dmabuf",
                      host.peermem || dmabuf ? ""
                                             : "`modprobe nvidia_peermem`, or use NVIDIA's open "
                                               "driver with Linux 5.12 and UCX 1.14 or later"});
}

}  // namespace

std::string WhyNoGpuDirect(const Gpu& gpu) {
  if (!UcxAllowsTransport({"cuda", "cuda_copy"})) return "UCX_TLS leaves out cuda_copy";
  if (!HasCuda()) return absl::StrCat("UCX ", ucp_get_version_string(), " has no CUDA support");
  if (LoadedUcxVersion() < kUcxWithNewProtocols) return "GPUDirect needs UCX 1.16 or later";
  if (UcxVariableIsOff("IB_GPU_DIRECT_RDMA")) return "UCX_IB_GPU_DIRECT_RDMA is off";
  if (HasPeerMemory() || gpu.exports_dmabuf()) return "";
  return "GPUDirect needs nvidia_peermem or dmabuf, and there is neither";
}

void DiagnoseRdma(const HostSurvey& host, std::vector<Finding>& findings) {
  CheckUcx(host, findings);
  CheckPorts(host, findings);
  ListFabrics(host, findings);
  DiagnoseUcxRoutes(host, LoadedUcxVersion(), findings);
  CheckLockedMemoryLimit(host, findings);
  CheckGpus(host, findings);
}

}  // namespace tensorferry
