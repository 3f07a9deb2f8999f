// TCP, through UCX's TCP transport. It runs our UCX code on a network without an RDMA card.

#include "absl/strings/match.h"

#include "base/net/child_sockets.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/backend.h"
#include "dataplane/backends/ucx/sockets.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

using enum UcxSetting::Strength;

constexpr ConnectionTuning kTcpTuning = {.segment = 512 << 10, .over_tcp = true};

class UcxTcpBackend : public UcxBackend {
 public:
  UcxTcpBackend(ProgressEngine& engine, std::vector<UcxSetting> settings,
                const ConnectionTuning& tuning, NetworkInterface interface, const PortRange& ports)
      : UcxBackend(engine, tuning),
        settings_(std::move(settings)),
        interface_(std::move(interface)),
        remark_(RemarkOnInterface(interface_, ListInterfaces())),
        ports_(ports) {}

  // UCX is given one port: given a range of which none is free, it tries for ever.
  absl::Status MakeContext() {
    HostPort address{interface_.address, 0};
    FERRY_ASSIGN_OR_RETURN(FileDescriptor claim, ClaimPort(address, ports_, ReuseAddress::kNo));
    std::vector<UcxSetting> settings = settings_;
    if (!ports_.any()) settings.push_back({"TCP_PORT_RANGE", absl::StrCat(address.port), kDerived});
    FERRY_ASSIGN_OR_RETURN(context_, UcxContext::Create(settings));
    claim_ = std::move(claim);
    address_ = std::move(address);
    return absl::OkStatus();
  }

  Capabilities capabilities() const override { return {}; }

  absl::StatusOr<OpenedConnection> Open(const LinkEnds& /*ends*/) override REQUIRES_ENGINE {
    // The port was given up with the last connection, whose sockets may still linger on it.
    if (!ports_.any() && idle() && !CheckCanListen(address_, ReuseAddress::kNo).ok()) {
      FERRY_RETURN_IF_ERROR(MakeContext());
    }
    const auto listeners = idle() ? std::optional(ListListeners()) : std::nullopt;
    // One port, and one system call to poll every connection.
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, SharedWorker(context_));
    if (listeners) CloseListenerInChildren(worker->address(), *listeners);
    return OpenedConnection{std::make_shared<UcxConnection>(std::move(worker), tuning_),
                            interface_.name, remark_};
  }

 private:
  const std::vector<UcxSetting> settings_;
  const NetworkInterface interface_;
  const std::string remark_;
  const PortRange ports_;
  std::shared_ptr<UcxContext> context_;
  HostPort address_;
  FileDescriptor claim_;
};

absl::StatusOr<std::unique_ptr<TransportBackend>> Create(ProgressEngine& engine,
                                                         const BackendOptions& options) {
  FERRY_RETURN_IF_ERROR(UcxBackend::CheckUsable(CheckUcxAllows({"tcp"}, "tcp")));
  const NetworkInterface& interface = options.interfaces.front();
  ConnectionTuning tuning = kTcpTuning;
  if (const std::optional<std::string> chosen = UcxVariable("TCP_TX_SEG_SIZE")) {
    tuning.segment = ParseByteSize(*chosen).value_or(0);
    if (tuning.segment < 4096) return Invalid("UCX_TCP_TX_SEG_SIZE must be a size from 4K up");
  }
  std::vector<UcxSetting> settings = {
      {"TLS", "tcp", kDerived},
      {"NET_DEVICES", interface.name, kDerived},
      {"TCP_TX_SEG_SIZE", absl::StrCat(tuning.segment), kDerived},
      // A larger segment than the receiver's would crash it.
      {"TCP_RX_SEG_SIZE", absl::StrCat(tuning.segment), kRequired},
      // Or connecting to a silent address would block every link.
      {"TCP_CONN_NB", "y", kRequired},
  };
  // UCX 1.13 aborts if an endpoint fails or closes while its answer to a wire-up request is queued.
  // Sends that complete at once need no wire-up, and with these settings every send can.
  if (LoadedUcxVersion() < UcxVersion{1, 14}) {
    tuning.retries = true;
    settings.insert(settings.end(), {{"ZCOPY_THRESH", "inf", kRequired},
                                     {"RNDV_THRESH", "inf", kRequired},
                                     {"BCOPY_THRESH", "auto", kRequired},
                                     {"KEEPALIVE_INTERVAL", "inf", kRequired}});
  }
  if (absl::StrContains(interface.address, ':'))
    settings.push_back({"TCP_AF_PRIO", "inet6,inet", kDefault});
  if (LoadedUcxVersion() >= UcxVersion{1, 16})
    settings.push_back({"TCP_BRIDGE_ENABLE", "y", kDefault});
  auto backend = std::make_unique<UcxTcpBackend>(engine, std::move(settings), tuning, interface,
                                                 options.ports);
  const absl::Status status = backend->MakeContext();
  if (status.ok()) return backend;
  // Too few ports are the user's mistake, not a reason to do without TCP.
  return absl::IsResourceExhausted(status) ? AsFatal(status) : status;
}

}  // namespace

extern const BackendFactory kUcxTcpFactory = {
    .create = Create, .library = UcxBackend::Library, .always_in_clear = true};

}  // namespace tensorferry
