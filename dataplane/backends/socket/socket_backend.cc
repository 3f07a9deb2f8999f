// TCP, on the kernel's sockets. docs/architecture.md describes how its parts fit together.

#include <algorithm>

#include "base/status.h"
#include "dataplane/backends/socket/socket_connection.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

static_assert(kMaxDataInterfaces <= kMaxRoutes);

class SocketBackend : public TransportBackend {
 public:
  SocketBackend(SocketHost host, std::string remark)
      : host_(std::move(host)), remark_(std::move(remark)) {}
  ~SocketBackend() override { Stop(); }

  Capabilities capabilities() const override { return {}; }
  std::string Describe() const override { return ""; }
  absl::Status CanReach(const LinkEndInfo& /*ours*/, const LinkEndInfo& /*theirs*/) const override {
    return absl::OkStatus();
  }
  absl::StatusOr<OpenedConnection> Open(const LinkEnds& ends) override REQUIRES_ENGINE {
    return OpenedConnection{.connection = SocketConnection::Open(host_, ends.role),
                            .remark = remark_};
  }
  bool idle() const override { return true; }  // Its connections close at once.
  void Stop() final {
    host_.connector->Stop();
    host_.loops->Stop();
  }

 private:
  SocketHost host_;
  const std::string remark_;
};

// The sockets on which a worker takes data connections. They have one port where they can.
class DataListeners {
 public:
  explicit DataListeners(const PortRange& range) : range_(range) {}

  // Returns the port.
  absl::StatusOr<int> Add(const std::string& host) {
    HostPort address{host, sockets_.empty() ? 0 : BoundPort(sockets_.front())};
    if (address.port != 0 && !CheckCanListen(address).ok()) address.port = 0;
    FERRY_ASSIGN_OR_RETURN(const FileDescriptor claim, ClaimPort(address, range_));
    FERRY_ASSIGN_OR_RETURN(FileDescriptor socket, ListenOnBothFamilies(address));
    return BoundPort(sockets_.emplace_back(std::move(socket)));
  }
  std::vector<FileDescriptor> Take() { return std::move(sockets_); }

 private:
  const PortRange range_;
  std::vector<FileDescriptor> sockets_;
};

// Unless the user named the interfaces, peers may also come the way that they reach the control
// plane, which is known to work.
absl::Status ListenForData(const BackendOptions& options, DataListeners& listeners,
                           v1::SocketAddress& address) {
  const bool follows_control = !options.interfaces_named && !options.control_host.empty();
  const bool on_all = follows_control && IsWildcard(options.control_host);
  int port = 0;
  for (const NetworkInterface& interface : options.interfaces) {
    FERRY_ASSIGN_OR_RETURN(port, listeners.Add(on_all ? options.control_host : interface.address));
    v1::SocketAddress::Interface& added = *address.add_interfaces();
    added.set_host(interface.address);
    added.set_port(port);
  }
  const std::string& own = options.interfaces.front().address;
  if (!follows_control || options.advertised_host == own) return absl::OkStatus();
  if (!on_all && options.control_host != own) {
    FERRY_ASSIGN_OR_RETURN(port, listeners.Add(options.control_host));
  }
  address.mutable_alternative()->set_host(options.advertised_host);
  address.mutable_alternative()->set_port(port);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<TransportBackend>> StartSocketBackend(
    ProgressEngine& engine, const BackendOptions& options) {
  SocketHost host;
  host.interfaces = options.interfaces;
  host.interfaces_named = options.interfaces_named;
  host.all_interfaces = ListInterfaces();
  host.encrypts_records = options.control_encrypted;
  host.address.set_encrypts(options.encrypt.value_or(options.control_encrypted));
  DataListeners listeners(options.ports);
  FERRY_RETURN_IF_ERROR(ListenForData(options, listeners, host.address));
  FERRY_ASSIGN_OR_RETURN(host.connector, Connector::Start(listeners.Take()));
  FERRY_ASSIGN_OR_RETURN(host.loops, SocketLoops::Create(engine));
  std::string remark = RemarkOnInterface(
      *std::ranges::max_element(options.interfaces, {}, &NetworkInterface::megabits),
      host.all_interfaces);
  return std::make_unique<SocketBackend>(std::move(host), std::move(remark));
}

absl::StatusOr<std::unique_ptr<TransportBackend>> CreateSocketBackend(
    ProgressEngine& engine, const BackendOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckUcxAllows({"tcp"}, "tcp"));
  auto backend = StartSocketBackend(engine, options);
  // Too few ports, threads or descriptors are no reason to do without TCP.
  if (absl::IsResourceExhausted(backend.status())) return AsFatal(backend.status());
  return backend;
}

}  // namespace

extern const BackendFactory kSocketFactory = {.create = CreateSocketBackend,
                                              .filter_interfaces = KeepUcxInterfaces};

}  // namespace tensorferry
