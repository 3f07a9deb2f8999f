// RDMA, through UCX's reliable-connection transports.

#include <algorithm>

#include "absl/strings/str_join.h"

#include "base/mutex.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/backend.h"
#include "dataplane/backends/ucx/memory_events.h"
#include "dataplane/backends/ucx/rdma/diagnosis.h"
#include "dataplane/backends/ucx/rdma/rdma_connection.h"
#include "dataplane/hardware/rdma_ports.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

using enum UcxSetting::Strength;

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

std::vector<UcxSetting> SettingsFor(const std::vector<RdmaPort>& ports, const RdmaOptions& options,
                                    bool limited, bool gpudirect) {
  std::vector<UcxSetting> settings = {
      // Closing an endpoint stops its peer's reads on RC, but not on DC.
      {"TLS", gpudirect ? "rc,cuda_copy" : "rc", kDerived},
      {"NET_DEVICES", absl::StrJoin(NamesOf(ports), ","), kDerived},
      // Packets would overtake each other.
      {"MAX_EAGER_RAILS", "1", kRequired},
      // Left alone, UCX may copy what it could read in place.
      {"ZCOPY_THRESH", "16k", kDefault},
  };
  if (ports.size() > 1) settings.push_back({"MAX_RMA_RAILS", absl::StrCat(ports.size()), kDefault});
  // Or UCX tries out an allocation on the GPU, and freeing it waits for all of the GPU's work.
  if (gpudirect && LoadedUcxVersion() >= UcxVersion{1, 18})
    settings.push_back({"RNDV_FRAG_MEM_TYPES", "host", kRequired});
  if (limited) {  // UCX's usual queues pin more than 64 MiB for each port.
    settings.insert(settings.end(), {{"IB_RX_QUEUE_LEN", "512", kDefault},
                                     {"IB_RX_BUFS_GROW", "576", kDefault},
                                     {"IB_TX_BUFS_GROW", "128", kDefault}});
  }
  const auto add = [&](const char* key, const std::optional<int>& value) {
    if (value) settings.push_back({key, absl::StrCat(*value), kDerived});
  };
  add("IB_GID_INDEX", options.gid_index);
  add("IB_SL", options.service_level);
  add("IB_TRAFFIC_CLASS", options.traffic_class);

  // Its keepalive connection aborts the process if a link is closed before it has connected.
  if (LoadedUcxVersion() < UcxVersion{1, 14})
    settings.push_back({"KEEPALIVE_INTERVAL", "inf", kRequired});
  // With the check, some RoCE devices never finish connecting.
  if (HasOldProtocols() && ports[0].link_layer == "Ethernet")
    settings.push_back({"UD_ETH_DGID_CHECK", "n", kDefault});
  // A cache that cannot see memory being unmapped would serve stale pages, and under a limit it
  // would take what UCX's own buffers need.
  const bool unwanted = UcxVariableIsOff("RCACHE_ENABLE");
  if (limited || unwanted || !UcxSeesUnmapping()) {
    settings.push_back({"RCACHE_ENABLE", "n", kRequired});
    if (HasOldProtocols()) settings.push_back({"IB_REG_METHODS", "direct", kRequired});
  }
  return settings;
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

  absl::Status Check() { return Current().status(); }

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
    std::vector<RdmaPort> all = ListRdmaPorts();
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
    FERRY_ASSIGN_OR_RETURN(std::vector<RdmaPort> ports,
                           ChooseRdmaPorts(all, wanted, numa_node_, near_gpu_));
    if (wanted.empty() && std::ssize(ports) > options_.rails) ports.resize(options_.rails);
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
    FERRY_ASSIGN_OR_RETURN(
        auto context,
        UcxContext::Create(SettingsFor(ports, options_, limit.has_value(), direct_gpu_ != nullptr),
                           UcxContext::kWithRma));
    // Several pieces are in flight on each link, and older UCX registers what it reads into again.
    const size_t max_region_size =
        std::min(kMaxRegionSize, limit.value_or(UINT64_MAX) / 64 / ports.size());
    return rails_ = {names, remark, context,
                     std::make_shared<UcxRegistrar>(context, max_region_size, limit.has_value(),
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
  FERRY_RETURN_IF_ERROR(backend->Check());
  return backend;
}

}  // namespace

extern const BackendFactory kUcxRdmaFactory = {.create = Create,
                                               .library = UcxBackend::Library,
                                               .diagnose = DiagnoseRdma,
                                               .always_in_clear = true};

}  // namespace tensorferry
