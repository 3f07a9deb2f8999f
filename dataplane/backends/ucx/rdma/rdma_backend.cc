// RDMA, through UCX's reliable-connection transports.

#include <algorithm>

#include "absl/strings/str_join.h"

#include "base/mutex.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/backend.h"
#include "dataplane/backends/ucx/memory_events.h"
#include "dataplane/backends/ucx/rdma/affinity.h"
#include "dataplane/backends/ucx/rdma/diagnosis.h"
#include "dataplane/backends/ucx/rdma/rdma_connection.h"
#include "dataplane/backends/ucx/rdma/settings.h"
#include "dataplane/hardware/rail_plan.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

// Within one of UCX's own buffers, so that it registers nothing behind our back.
constexpr ConnectionTuning kTuning = {.segment = 8 << 10};
// Registering more at once would hold the engine lock for too long.
constexpr size_t kMaxRegionSize = 256 << 20;

bool HasOldProtocols() { return LoadedUcxVersion() < kUcxWithNewProtocols; }

std::vector<std::string> NamesOf(const std::vector<RdmaPort>& ports) {
  std::vector<std::string> names(ports.size());
  std::transform(ports.begin(), ports.end(), names.begin(), std::mem_fn(&RdmaPort::name));
  return names;
}

class UcxRdmaBackend : public UcxBackend {
 public:
  UcxRdmaBackend(ProgressEngine& engine, const BackendOptions& options)
      : UcxBackend(engine, kTuning), options_(options.rdma) {
    const DeviceManager* devices = options.devices;
    if (devices == nullptr || devices->gpus().empty() || ListRdmaPorts().empty()) return;
    why_no_gpudirect_ = WhyNoGpuDirect(*devices->gpus()[0]);
    if (why_no_gpudirect_.empty()) direct_gpu_ = devices->gpus()[0];
    if (const Gpu* likeliest = devices->LikeliestGpu()) near_gpu_ = likeliest->pci_address();
  }

  Capabilities capabilities() const override {
    return {.remote_reads = true, .why_no_gpudirect = why_no_gpudirect_};
  }

  absl::Status Check(ProgressEngine& engine) {
    FERRY_ASSIGN_OR_RETURN(const std::vector<RdmaPort> ports, Choose());
    if (options_.bind_progress) BindProgressThread(engine, ports[0].numa_node);
    return Current().status();
  }

  absl::StatusOr<OpenedConnection> Open(LinkRole /*role*/) override REQUIRES_ENGINE {
    FERRY_ASSIGN_OR_RETURN(const Rails rails, Current());
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, SharedWorker(rails.context));
    return OpenedConnection{
        std::make_shared<RdmaConnection>(std::move(worker), kTuning, rails.registrar), rails.names,
        rails.remark};
  }

  absl::StatusOr<MemoryRegistration> Preregister(MutableBytes range, Gpu* gpu) override {
    if (gpu != nullptr && !why_no_gpudirect_.empty()) return MemoryRegistration();
    const absl::StatusOr<Rails> rails = Current();
    if (!rails.ok()) return MemoryRegistration();  // No transfer will use RDMA either.
    return rails->registrar->Preregister(range, gpu);
  }

 private:
  // A context over the ports that were up when it was made.
  struct Rails {
    std::string names;
    std::string remark;
    std::shared_ptr<UcxContext> context;
    std::shared_ptr<UcxRegistrar> registrar;
  };

  absl::StatusOr<std::vector<RdmaPort>> Choose() const {
    std::vector<RdmaPort> all = ListRdmaPorts(options_.gid_index);
    std::vector<std::string> wanted = options_.devices;
    if (const auto allowed = UcxNetDevicesAmong(NamesOf(all));
        allowed && wanted.empty() && !all.empty()) {
      if (allowed->empty()) {
        return Error(absl::StatusCode::kFailedPrecondition,
                     "UCX_NET_DEVICES=", Printable(*UcxVariable("NET_DEVICES")),
                     " names no RDMA device");
      }
      std::erase_if(all, [&](const RdmaPort& port) {
        return std::count(allowed->begin(), allowed->end(), port.name()) == 0;
      });
      // A list of what to leave out chooses nothing.
      if (!UcxVariable("NET_DEVICES")->starts_with('^')) wanted = *allowed;
    }
    PortWishes wishes{.named = wanted, .rails = options_.rails, .numa_node = numa_node_};
    if (!near_gpu_.empty()) wishes.gpus = {near_gpu_};
    FERRY_ASSIGN_OR_RETURN(const PortOffer offer, OfferPorts(all, wishes));
    std::vector<RdmaPort> ports;
    for (size_t index : PreferredPorts(offer, 0))
      ports.push_back(*std::ranges::find(all, offer.ports[index].name, &RdmaPort::name));
    return ports;
  }

  // Looks at the ports each time, so that a new link leaves out a rail that has gone down.
  absl::StatusOr<Rails> Current() {
    FERRY_ASSIGN_OR_RETURN(std::vector<RdmaPort> ports, Choose());
    std::string remark;
    if (ports.size() > 1 && HasOldProtocols()) {
      remark =
          absl::StrCat(ports[1].name(), " is unused: reading over several rails needs UCX 1.16");
      ports.resize(1);
    }
    const std::string names = absl::StrJoin(NamesOf(ports), ",");
    const MutexLock lock(mutex_);
    if (names == rails_.names) return rails_;
    const std::optional<uint64_t> limit = LockedMemoryLimit();
    FERRY_RETURN_IF_ERROR(CheckLockedMemory(limit));
    const PortSetup setup{.port = names,
                          .ethernet = ports[0].ethernet(),
                          .options = options_,
                          .gpudirect = direct_gpu_ != nullptr,
                          .locked_memory_limit = limit,
                          .ports_sharing_limit = ports.size(),
                          .version = LoadedUcxVersion(),
                          .sees_unmapping = UcxSeesUnmapping(),
                          .needed_gid_index = ports[0].needed_gid_index};
    std::vector<UcxSetting> settings = SettingsFor(setup);
    // Above the segment size, or UCX would register what we send as messages.
    settings.push_back({"ZCOPY_THRESH", "16k", UcxSetting::Strength::kDefault});
    FERRY_ASSIGN_OR_RETURN(auto context, UcxContext::Create(settings, UcxContext::kWithRma));
    // Several pieces are in flight on each link, and older UCX registers what it reads into again.
    const size_t max_region_size =
        std::min(kMaxRegionSize, limit.value_or(UINT64_MAX) / 64 / ports.size());
    return rails_ = {names, remark, context,
                     std::make_shared<UcxRegistrar>(context, max_region_size, IsTight(limit),
                                                    direct_gpu_)};
  }

  const RdmaOptions options_;
  const int numa_node_ = CurrentNumaNode();
  std::string near_gpu_;       // The PCI address of the GPU that the ports should be near, if any.
  Gpu* direct_gpu_ = nullptr;  // Any GPU, if GPUDirect is used.
  std::string why_no_gpudirect_;
  Mutex mutex_;  // Preregister does not take the engine lock.
  Rails rails_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::unique_ptr<TransportBackend>> Create(ProgressEngine& engine,
                                                         const BackendOptions& options) {
  std::vector<std::string> names = {"ib", "rc"};
  // Naming one kind of RC is enough, but leaving one out leaves the other.
  if (!UcxVariable("TLS").value_or("").starts_with('^')) {
    names.insert(names.end(), {"rc_v", "rc_x", "rc_verbs", "rc_mlx5"});
  }
  FERRY_RETURN_IF_ERROR(UcxBackend::CheckUsable(names, "rc"));
  auto backend = std::make_unique<UcxRdmaBackend>(engine, options);
  FERRY_RETURN_IF_ERROR(backend->Check(engine));
  return backend;
}

}  // namespace

extern const BackendFactory kUcxRdmaFactory = {.create = Create,
                                               .library = UcxBackend::Library,
                                               .diagnose = DiagnoseRdma,
                                               .always_in_clear = true};

}  // namespace tensorferry
