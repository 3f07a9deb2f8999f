// RDMA, through UCX's reliable-connection transports.

#include <algorithm>
#include <set>

#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/backend.h"
#include "dataplane/backends/ucx/rdma/affinity.h"
#include "dataplane/backends/ucx/rdma/diagnosis.h"
#include "dataplane/backends/ucx/rdma/rdma_connection.h"
#include "dataplane/backends/ucx/rdma/worker_ports.h"
#include "dataplane/transport/peer_timeout.h"

namespace tensorferry {
namespace {

// A segment is one of UCX's own buffers. Older versions would register what they send from 1 KiB
// on, the size from which they read in place.
constexpr ConnectionTuning kTuning = {.segment = 8 << 10, .max_unpacked = 512};
constexpr Nanos kLinger = std::chrono::seconds(30);

// Empty also if there is no GPU or no card.
std::string WhyNoGpuDirectFor(const DeviceManager* devices) {
  if (devices == nullptr || devices->gpus().empty() || ListRdmaPorts().empty()) return "";
  return WhyNoGpuDirect(*devices->gpus()[0]);
}

// It follows what every UCX back end says.
v1::RdmaOffer OfferOf(const LinkEndInfo& end) {
  const size_t start = std::min(end.description.size(), sizeof(UcxBackend::Description));
  v1::RdmaOffer offer;
  if (offer.ParseFromString(std::string(end.description.substr(start)))) return offer;
  return {};
}

absl::StatusOr<PortOffer> PortsOf(const v1::RdmaOffer& offer, const LinkEndInfo& end) {
  absl::StatusOr<PortOffer> ports = ParseOffer(offer);
  if (ports.ok()) return ports;
  return WithMessage(ports.status(),
                     absl::StrCat("on ", end.worker, ", ", ports.status().message()));
}

class UcxRdmaBackend : public UcxBackend {
 public:
  UcxRdmaBackend(ProgressEngine& engine, const BackendOptions& options)
      : UcxBackend(engine, kTuning),
        why_no_gpudirect_(WhyNoGpuDirectFor(options.devices)),
        ports_(options.rdma, options.devices,
               why_no_gpudirect_.empty() && options.devices != nullptr &&
                   !options.devices->gpus().empty()) {}

  Capabilities capabilities() const override {
    return {.remote_reads = true, .reconnects = true, .why_no_gpudirect = why_no_gpudirect_};
  }

  // Opens the ports that host memory takes.
  absl::Status Start(bool bind_progress) {
    FERRY_ASSIGN_OR_RETURN(const auto ports, ports_.OpenPreferred(nullptr));
    if (bind_progress) BindProgressThread(engine_, ports_.NumaNodeOf(*ports[0]));
    return absl::OkStatus();
  }

  std::string Describe() const override {
    const absl::StatusOr<v1::RdmaOffer> offer = ports_.Offer();
    v1::RdmaOffer none;
    none.set_why_none(Printable(Std(offer.status().message())));
    return UcxBackend::Describe() + offer.value_or(none).SerializeAsString();
  }

  absl::Status CanReach(const LinkEndInfo& ours, const LinkEndInfo& theirs) const override {
    FERRY_RETURN_IF_ERROR(UcxBackend::CanReach(ours, theirs));
    FERRY_ASSIGN_OR_RETURN(const PortOffer here, PortsOf(OfferOf(ours), ours));
    FERRY_ASSIGN_OR_RETURN(const PortOffer there, PortsOf(OfferOf(theirs), theirs));
    // Whether two ports can meet does not depend on who dials.
    absl::Status status = PlanRails(here, there, /*spares=*/false).status();
    return status.ok() ? status : absl::UnavailableError(status.message());
  }

  absl::StatusOr<OpenedConnection> Open(const LinkEnds& ends) override REQUIRES_ENGINE {
    const v1::RdmaOffer ours = OfferOf(ends.ours);
    const v1::RdmaOffer theirs = OfferOf(ends.theirs);
    LinkPorts ports{ends.role, {}, {}};
    FERRY_ASSIGN_OR_RETURN(ports.ours, PortsOf(ours, ends.ours));
    FERRY_ASSIGN_OR_RETURN(ports.theirs, PortsOf(theirs, ends.theirs));
    FERRY_ASSIGN_OR_RETURN(const std::vector<Rail> planned, ports.Plan(/*spares=*/ends.is_retry));
    std::vector<RailEnd> rails;
    for (const Rail rail : planned) {
      RailEnd& end = rails.emplace_back(RailEnd{rail});
      const std::string& port = ports.ours.ports[ports.OurPort(rail)].name;
      // A fault can outrun the offer: that is cached. UCX may abort if it sets a connection up on
      // a port that is down.
      end.failure = ends.is_retry && !PortIsActive(port)
                        ? Error(absl::StatusCode::kUnavailable, port, " is DOWN")
                        : OpenRail(port, ends.theirs.worker, end);
    }
    if (ends.is_retry) Linger(rails);
    const bool has_spares =
        !ends.is_retry && ports.Plan(/*spares=*/true).value_or(planned).size() > planned.size();
    const auto note_in_use = [this](const Gpu& gpu) { ports_.NoteInUse(gpu); };
    return OpenedConnection{
        .connection = RdmaConnection::Open(
            engine_,
            {.ports = std::move(ports),
             .rails = std::move(rails),
             .registrar = {user_regions_, ports_.GpusOf(ours), note_in_use, LockedMemoryLimit()},
             // A working rail's probe takes milliseconds, and a dead one's half a minute.
             .grace = ends.peer_timeout / kTicksPerTimeout,
             .peer = ends.theirs.worker,
             .lacks_port = ours.lacks_port() || theirs.lacks_port()}),
        .has_alternative = has_spares};
  }

  void BeginStopping() override REQUIRES_ENGINE { StopLingering(); }

  absl::StatusOr<MemoryRegistration> Preregister(MutableBytes range, Gpu* gpu) override {
    if (gpu != nullptr && !why_no_gpudirect_.empty()) return MemoryRegistration();
    // Without a port now, it is registered when a transfer finds one.
    return user_regions_->Add(
        range, gpu,
        ports_.OpenPreferred(gpu).value_or(std::vector<std::shared_ptr<PortContext>>()));
  }

 private:
  absl::Status OpenRail(const std::string& port, const std::string& peer, RailEnd& rail)
      REQUIRES_ENGINE {
    FERRY_ASSIGN_OR_RETURN(rail.port, ports_.Open(port));
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker,
                           SharedWorker(rail.port->context(), peer));
    rail.connection = std::make_shared<RailConnection>(std::move(worker), kTuning, peer);
    return absl::OkStatus();
  }

  // The UCP workers of spare and dead rails are slow to make, and each link's retry needs them.
  void Linger(const std::vector<RailEnd>& rails) REQUIRES_ENGINE {
    for (const RailEnd& rail : rails) {
      if (rail.connection != nullptr) lingering_.insert(rail.connection->worker());
    }
    if (!linger_timer_.is_set()) linger_timer_.Set(Now() + kLinger);
  }

  void StopLingering() REQUIRES_ENGINE {
    linger_timer_.Cancel();
    for (const auto& worker : std::exchange(lingering_, {})) engine_.Retire(worker);
  }

  std::set<std::shared_ptr<UcxWorker>> lingering_;
  ProgressEngine::Timer linger_timer_{engine_, [this]() REQUIRES_ENGINE { StopLingering(); }};
  const std::string why_no_gpudirect_;
  mutable WorkerPorts ports_;  // Describe brings its offer up to date.
  const std::shared_ptr<UserRegions> user_regions_ = std::make_shared<UserRegions>();
};

absl::StatusOr<std::unique_ptr<TransportBackend>> Create(ProgressEngine& engine,
                                                         const BackendOptions& options) {
  FERRY_RETURN_IF_ERROR(UcxBackend::CheckUsable(CheckUcxAllowsRc()));
  auto backend = std::make_unique<UcxRdmaBackend>(engine, options);
  // Ports that are down may come up, and links then move to them.
  absl::Status status = backend->Start(options.rdma.bind_progress);
  if (!status.ok() && (options.required || !absl::IsUnavailable(status))) return status;
  return backend;
}

}  // namespace

extern const BackendFactory kUcxRdmaFactory = {.create = Create,
                                               .library = UcxBackend::Library,
                                               .diagnose = DiagnoseRdma,
                                               .always_in_clear = true};

}  // namespace tensorferry
