// The transport seam: what a back end implements. docs/architecture.md says how to add one.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "base/net/network.h"
#include "base/net/port_range.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/hardware/host_survey.h"
#include "dataplane/transport/connection.h"
#include "devices/device_manager.h"
#include "proto/link.pb.h"
#include "tensorferry/path.h"

namespace tensorferry {

// A connection to another process, which receives from the start but sends only once connected.
class RemoteConnection : public Connection {
 public:
  // Opaque bytes, which reach the peer's Connect undamaged.
  virtual std::string address() const = 0;
  virtual absl::Status Connect(std::string_view peer_address) REQUIRES_ENGINE = 0;
};

// Which end opened the link's control stream. Only in that direction is the network known to let a
// connection through.
enum class LinkRole { kDialled, kAnswered };

struct OpenedConnection {
  std::shared_ptr<RemoteConnection> connection;
  // For the link's Path.
  std::string interface = {};
  std::string remark = {};
  // If it fails, opening another as a retry would try other paths. Both ends must say alike.
  bool has_alternative = false;
};

// What a back end can do. It decides how GPU memory travels.
struct Capabilities {
  bool same_host = false;     // Its peers are on this host, so CUDA IPC reaches them.
  bool remote_reads = false;  // Its connections have a RemoteReader.
  // Its paths come and go. So a link that could use it replaces a connection that fails, and comes
  // back to it after a fallback.
  bool reconnects = false;
  std::string why_no_gpudirect = {};  // Empty if that reader reaches GPU memory, or there is none.
};

// What one end of a link has said about itself to a back end.
struct LinkEndInfo {
  const std::string& worker;
  std::string_view description;  // From TransportBackend::Describe.
};

// The link for which a connection is opened.
struct LinkEnds {
  LinkRole role;
  LinkEndInfo ours;
  LinkEndInfo theirs;
  Nanos peer_timeout;
  bool is_retry;  // An earlier connection or probe of this link has failed.
};

// One transport of one worker, whose Transports own it.
class TransportBackend {
 public:
  virtual ~TransportBackend() = default;
  virtual Capabilities capabilities() const = 0;
  // Opaque bytes for the peer's CanReach, asked for anew for each handshake.
  virtual std::string Describe() const = 0;
  // An error that says why the two should not try this transport. Both ends must decide alike.
  // UNAVAILABLE means that the cause may pass.
  virtual absl::Status CanReach(const LinkEndInfo& ours, const LinkEndInfo& theirs) const = 0;
  virtual absl::StatusOr<OpenedConnection> Open(const LinkEnds& ends) REQUIRES_ENGINE = 0;
  // For Worker::Register. The result is empty if registering ahead gains nothing.
  virtual absl::StatusOr<MemoryRegistration> Preregister(MutableBytes /*range*/, Gpu* /*gpu*/) {
    return MemoryRegistration();
  }
  // No more connections will be opened, so it lets go of what it keeps for them.
  virtual void BeginStopping() REQUIRES_ENGINE {}
  // Whether every connection has finished closing.
  virtual bool idle() const REQUIRES_ENGINE = 0;
  // Ends its threads and frees its ports, after its last connection. It may be repeated.
  virtual void Stop() {}
};

inline constexpr size_t kMaxDataInterfaces = 16;

// A worker's settings, of which each back end takes what it needs.
struct BackendOptions {
  std::vector<NetworkInterface> interfaces;  // For TCP; at least one.
  RdmaOptions rdma = {};
  const DeviceManager* devices = nullptr;
  PortRange ports = {};
  bool interfaces_named = false;  // By the user, so TCP must use no other.
  // The hosts on which the control plane listens, in numbers, and at which peers dial it.
  std::string control_host = {};
  std::string advertised_host = {};
  bool control_encrypted = false;
  std::optional<bool> encrypt = {};  // As in WorkerOptions.
  bool required = false;             // The worker has no other back end to begin with.
};

// What a back end offers before any worker exists. All but `create` may be null.
struct BackendFactory {
  // After an error the worker goes on with its other back ends, unless the error is
  // INVALID_ARGUMENT or marked with AsFatal.
  absl::StatusOr<std::unique_ptr<TransportBackend>> (*create)(ProgressEngine&,
                                                              const BackendOptions&);
  // Why it can never connect these two hosts, or empty. Both ends must decide alike.
  std::string (*why_unreachable)(const v1::HostIdentity&, const v1::HostIdentity&) = nullptr;
  // The library that it runs on and its version, for `tensorferry --version`.
  std::string (*library)() = nullptr;
  // Adds its findings for `tensorferry doctor`.
  void (*diagnose)(const HostSurvey&, std::vector<Finding>&) = nullptr;
  // Removes the network interfaces that the user's environment rules out, but never all.
  void (*filter_interfaces)(std::vector<std::string>& names) = nullptr;
  // Whether what it sends can be read on the network, whatever the settings.
  bool always_in_clear = false;
};

absl::Status AsFatal(absl::Status status);

struct RegisteredBackend {
  std::string_view name;  // Both ends of a link know it by this.
  Transport kind;         // What users choose and see.
  const BackendFactory& factory;
};

// The lines of backends/list.inc. Exported for the command; it is not part of the public API.
TENSORFERRY_API std::span<const RegisteredBackend> RegisteredBackends();

}  // namespace tensorferry
