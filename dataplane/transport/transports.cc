#include "dataplane/transport/transports.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/context.h"
#include "dataplane/backends/ucx/environment.h"
#include "dataplane/backends/ucx/backend.h"
#include "dataplane/backends/ucx/features.h"
#include "dataplane/backends/ucx/rdma/registrar.h"
#include "dataplane/hardware/rdma_ports.h"
#include "dataplane/transport/path_choice.h"

namespace tensorferry {
namespace {

Transports::Entry OpenOne(ProgressEngine& engine, Transport transport,
                          const NetworkInterface& interface, const RdmaOptions& rdma,
                          const RdmaGpus& gpus, const PortRange& ports) {
  FERRY_RETURN_IF_ERROR(CheckUcxAllows(transport));
  if (transport == Transport::kShm) return MakeSharedMemoryFactory(engine);
  if (transport == Transport::kRdma) return MakeRdmaFactory(engine, rdma, gpus);
  return MakeTcpFactory(engine, interface, ports);
}

}  // namespace

absl::StatusOr<Transports> Transports::Open(ProgressEngine& engine, Transport wanted,
                                            const NetworkInterface& interface,
                                            const RdmaOptions& rdma, const DeviceManager* devices,
                                            const PortRange& ports) {
  FERRY_RETURN_IF_ERROR(CheckOnlyOneUcxIsLoaded());
  v1::GpuSupport support;
  RdmaGpus gpus;
  if (devices != nullptr && !devices->gpus().empty()) {
    support.set_present(true);
    support.set_why_no_gpudirect(ListRdmaPorts().empty() ? "there is no RDMA device"
                                                         : WhyNoGpuDirect(*devices->gpus()[0]));
    if (support.why_no_gpudirect().empty()) gpus.direct = devices->gpus()[0];
    if (const Gpu* likeliest = devices->LikeliestGpu()) gpus.near = likeliest->pci_address();
  } else if (devices != nullptr) {
    support.set_why_absent(devices->why_no_gpu().empty() ? "there is no GPU"
                                                         : devices->why_no_gpu());
  }

  std::map<Transport, Entry> entries;
  std::string reasons;
  bool any = false;
  for (Transport transport : {Transport::kShm, Transport::kRdma, Transport::kTcp}) {
    if (wanted != Transport::kAuto && wanted != transport) {
      entries[transport] = Error(absl::StatusCode::kFailedPrecondition, "the transport is set to ",
                                 Absl(NameOf(wanted)));
      continue;
    }
    const Entry& entry = entries[transport] =
        OpenOne(engine, transport, interface, rdma, gpus, ports);
    // A device that was asked for by name and does not exist is a mistake, not a reason to fall
    // back. So are too few ports.
    if (absl::IsInvalidArgument(entry.status()) ||
        (transport == Transport::kTcp && absl::IsResourceExhausted(entry.status()))) {
      return entry.status();
    }
    any |= entry.ok();
    absl::StrAppend(&reasons, reasons.empty() ? "" : "; ", Absl(NameOf(transport)), ": ",
                    entry.status().message());
  }
  if (any) {
    Transports transports(std::move(entries));
    transports.gpu_ = std::move(support);
    return transports;
  }
  return Error(absl::StatusCode::kFailedPrecondition, "cannot use the transport ",
               Absl(NameOf(wanted)), " (", reasons, ")");
}

uint64_t Transports::CountRegisteredBytes() { return CountPinnedBytes(); }

void Transports::Describe(v1::LinkHello& hello) const {
  hello.set_ucx_major(LoadedUcxVersion().major);
  hello.set_ucx_minor(LoadedUcxVersion().minor);
  *hello.mutable_host() = ThisHost();
  *hello.mutable_gpu() = gpu_;
  for (const auto& [transport, entry] : entries_) {
    v1::TransportSupport& support = *hello.add_transports();
    support.set_transport(static_cast<v1::Transport>(transport));
    support.set_unavailable(Printable(Std(entry.status().message())));
    if (entry.ok()) support.set_segment_size((*entry)->segment_size());
  }
}

absl::StatusOr<std::shared_ptr<void>> Transports::Register(MutableBytes range, Gpu* gpu) const {
  if (gpu != nullptr && !gpu_.why_no_gpudirect().empty()) return nullptr;
  if (!entries_.at(Transport::kRdma).ok()) return nullptr;
  return at(Transport::kRdma).Register(range, gpu);
}

bool Transports::idle() const {
  return std::all_of(entries_.begin(), entries_.end(), [](const auto& entry) {
    return !entry.second.ok() || (*entry.second)->idle();
  });
}

std::string RemarkOnInterface(const NetworkInterface& used,
                              const std::vector<NetworkInterface>& all) {
  const NetworkInterface* fastest = &used;
  for (const NetworkInterface& other : all) {
    if (other.megabits > fastest->megabits) fastest = &other;
  }
  if (used.megabits == 0 || fastest == &used) return "";
  return absl::StrCat(fastest->name, " (", fastest->megabits, " Mbit/s) is faster than ", used.name,
                      " (", used.megabits, " Mbit/s) but is not the data interface");
}

}  // namespace tensorferry
