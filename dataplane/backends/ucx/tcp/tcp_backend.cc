#include "dataplane/backends/ucx/backend.h"

#include "absl/strings/match.h"

#include "base/net/child_sockets.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/connection.h"
#include "dataplane/backends/ucx/environment.h"
#include "dataplane/backends/ucx/sockets.h"
#include "dataplane/backends/ucx/worker_source.h"
#include "dataplane/transport/transports.h"

namespace tensorferry {
namespace {

using enum UcxSetting::Strength;

// UCX's limit is 64 KiB.
constexpr ConnectionTuning kShmTuning = {.segment = 60 << 10, .gathers = true};
constexpr size_t kShmQueueLength = 16;
constexpr ConnectionTuning kTcpTuning = {.segment = 512 << 10, .over_tcp = true};

class UcxFactory : public TransportBackend {
 public:
  UcxFactory(ProgressEngine& engine, std::shared_ptr<UcxContext> context,
             const ConnectionTuning& tuning)
      : workers_(engine), context_(std::move(context)), tuning_(tuning) {}

  size_t segment_size() const override { return tuning_.segment; }
  bool idle() const override { return workers_.idle(); }

 protected:
  UcxWorkerSource workers_;
  std::shared_ptr<UcxContext> context_;
  const ConnectionTuning tuning_;
};

class SharedMemoryFactory : public UcxFactory {
 public:
  using UcxFactory::UcxFactory;

  absl::StatusOr<OpenedConnection> Open() override {
    // A peer that dies while writing can block a worker's queue for good.
    absl::StatusOr<std::shared_ptr<UcxWorker>> worker = workers_.Private(context_);
    if (worker.ok())
      return OpenedConnection{std::make_shared<UcxConnection>(*std::move(worker), tuning_)};
    return WithContext("no System V shared memory is to be had (see `ipcs -l`)", worker.status());
  }
};

class TcpFactory : public UcxFactory {
 public:
  TcpFactory(ProgressEngine& engine, std::vector<UcxSetting> settings,
             const ConnectionTuning& tuning, NetworkInterface interface, const PortRange& ports)
      : UcxFactory(engine, nullptr, tuning),
        settings_(std::move(settings)),
        interface_(std::move(interface)),
        remark_(RemarkOnInterface(interface_, ListInterfaces())),
        ports_(ports) {}

  // UCX is given one port: given a range of which none is free, it tries for ever.
  absl::Status MakeContext() {
    HostPort address{interface_.address, 0};
    FERRY_ASSIGN_OR_RETURN(FileDescriptor claim, ClaimPort(address, ports_, Lingering::kInTheWay));
    std::vector<UcxSetting> settings = settings_;
    if (!ports_.any()) settings.push_back({"TCP_PORT_RANGE", absl::StrCat(address.port), kDerived});
    FERRY_ASSIGN_OR_RETURN(context_, UcxContext::Create(settings));
    claim_ = std::move(claim);
    address_ = std::move(address);
    return absl::OkStatus();
  }

  absl::StatusOr<OpenedConnection> Open() override {
    // The port was given up with the last connection, whose connections may still linger on it.
    if (!ports_.any() && workers_.idle() && !CheckCanListen(address_, Lingering::kInTheWay).ok()) {
      FERRY_RETURN_IF_ERROR(MakeContext());
    }
    const auto listeners = workers_.idle() ? std::optional(ListListeners()) : std::nullopt;
    // One port, and one system call to poll every connection.
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, workers_.Shared(context_));
    if (listeners) CloseListenerInChildren(worker->address(), *listeners);
    return OpenedConnection{std::make_shared<UcxConnection>(std::move(worker), tuning_),
                            interface_.name, remark_};
  }

 private:
  const std::vector<UcxSetting> settings_;
  const NetworkInterface interface_;
  const std::string remark_;
  const PortRange ports_;
  HostPort address_;
  FileDescriptor claim_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TransportBackend>> MakeSharedMemoryFactory(ProgressEngine& engine) {
  const std::vector<UcxSetting> settings = {
      // Not cma, which can report success with the wrong bytes. Not posix, whose address is a file
      // descriptor: once its owner has closed it, a late peer would write into whatever came next.
      {"TLS", "sysv", kDerived},
      {"MM_ERROR_HANDLING", "y", kRequired},
      // Each end writes into the other's queue as if it had its own shape.
      {"MM_SEG_SIZE", absl::StrCat(kShmTuning.segment), kRequired},
      {"MM_FIFO_SIZE", absl::StrCat(kShmQueueLength), kRequired},
      {"MM_FIFO_ELEM_SIZE", "256", kRequired},
      // The queue's buffers and a spare, in one segment that the probe makes the peer map.
      {"MM_RX_BUFS_GROW", absl::StrCat(kShmQueueLength + 1), kDefault},
  };
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxContext> context, UcxContext::Create(settings));
  return std::make_unique<SharedMemoryFactory>(engine, std::move(context), kShmTuning);
}

absl::StatusOr<std::unique_ptr<TransportBackend>> MakeTcpFactory(ProgressEngine& engine,
                                                                 const NetworkInterface& interface,
                                                                 const PortRange& ports) {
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
  auto factory =
      std::make_unique<TcpFactory>(engine, std::move(settings), tuning, interface, ports);
  FERRY_RETURN_IF_ERROR(factory->MakeContext());
  return factory;
}

}  // namespace tensorferry
