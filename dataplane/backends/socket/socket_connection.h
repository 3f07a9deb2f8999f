#pragma once

#include <bitset>
#include <memory>
#include <string>
#include <vector>

#include "dataplane/backends/socket/connector.h"
#include "dataplane/backends/socket/record_channel.h"
#include "dataplane/backends/socket/route_plan.h"
#include "dataplane/backends/socket/socket_carrier.h"
#include "dataplane/transport/backend.h"

namespace tensorferry {

// What a worker's socket connections share. Its back end owns it.
struct SocketHost {
  std::unique_ptr<SocketLoops> loops;
  std::unique_ptr<Connector> connector;
  std::vector<NetworkInterface> interfaces;  // The data interfaces.
  bool interfaces_named = false;
  std::vector<NetworkInterface> all_interfaces;
  bool encrypts_records = false;
  v1::SocketAddress address;  // Without a link and its key.
};

// A link's connection over TCP sockets. It keeps the link's routes up: it dials them if this end
// dialled the link, notices one that has stopped, and gives their sockets to the RecordChannel and
// the SocketCarrier. A Handshake owns it, and then a Link. Used under the engine lock.
class SocketConnection final : public RemoteConnection,
                               public std::enable_shared_from_this<SocketConnection>,
                               private RecordChannel::Delegate,
                               private SocketCarrier::Delegate {
 public:
  static std::shared_ptr<SocketConnection> Open(SocketHost& host, LinkRole role) REQUIRES_ENGINE;
  SocketConnection(SocketHost& host, LinkRole role) REQUIRES_ENGINE;

  std::string address() const override;
  absl::Status Connect(std::string_view peer_address) override REQUIRES_ENGINE;
  size_t max_send_size() const override { return kMaxPacketSize; }
  bool busy() const override { return !closed_ && records_.busy(); }
  void SendPacket(Bytes packet) override REQUIRES_ENGINE;
  void SendChunk(const ChunkHeader& header, Bytes data) override REQUIRES_ENGINE;
  BulkCarrier* carrier() override { return carrier_.get(); }
  bool HeardWithin(Nanos span) const override REQUIRES_ENGINE;
  void Amend(Path& path) const override REQUIRES_ENGINE;
  void Close(std::function<void()> released) override REQUIRES_ENGINE;

 private:
  struct Route {
    const HostPort& next_target() const { return plan.targets[failures % plan.targets.size()]; }

    uint64_t epoch = 0;
    bool up = false;
    std::string interface = {};
    std::string trouble = {};  // Why it is not up.
    int silent_checks = 0;

    // At the dialling end.
    RoutePlan plan = {};
    HostPort reached = {};  // The target that worked, in numbers.
    bool dialling = false;
    Instant dial_at = {};
    size_t failures = 0;  // In a row.
    size_t refusals = 0;
    std::bitset<2 * kStreamSlots> dialling_streams = {};
  };

  void Dial(size_t route, SocketHello::Purpose purpose, size_t slot = 0) REQUIRES_ENGINE;
  void OnDialled(const SocketHello& hello, absl::StatusOr<Connector::Socket> socket)
      REQUIRES_ENGINE;
  void OnAccepted(const SocketHello& hello, Connector::Socket socket) REQUIRES_ENGINE;
  void Adopt(const SocketHello& hello, Connector::Socket socket) REQUIRES_ENGINE;
  void TakeDown(size_t route, std::string_view cause) REQUIRES_ENGINE;
  void CheckRoutes() REQUIRES_ENGINE;
  void TakeDownSilentRoutes() REQUIRES_ENGINE;
  // Of the route's sockets, with that for records first. Empty if it is down.
  std::vector<TlsSocket::Traffic> TrafficOf(size_t route) const;
  void Fail(const absl::Status& status) REQUIRES_ENGINE;

  bool OnRecord(RecordType type, Bytes body) override REQUIRES_ENGINE;
  void OnWritable() override REQUIRES_ENGINE { listener_->OnSendDone(); }
  void OnActive() override REQUIRES_ENGINE;
  void OnSocketFailed(size_t route, const absl::Status& status) override REQUIRES_ENGINE;
  void OpenStream(size_t route, size_t slot) override REQUIRES_ENGINE;
  void OnProtocolBroken(const absl::Status& status) override REQUIRES_ENGINE { Fail(status); }

  SocketHost& host_;
  const bool dials_;
  SocketLoops::Use use_;
  uint64_t link_ = 0;
  std::string key_;
  bool encrypts_streams_ = false;

  std::vector<Route> routes_;
  RecordChannel records_;
  const std::shared_ptr<SocketCarrier> carrier_;
  ProgressEngine::Timer check_timer_;
  bool has_been_up_ = false;
  bool failed_ = false;
  bool closed_ = false;
};

}  // namespace tensorferry
