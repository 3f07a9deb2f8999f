#pragma once

#include <cstddef>
#include <memory>

#include <ucp/api/ucp.h>

#include "dataplane/backends/ucx/tcp_socket.h"
#include "dataplane/backends/ucx/worker.h"
#include "dataplane/transport/backend.h"

namespace tensorferry {

struct ConnectionTuning {
  size_t segment = 0;  // The size of one of the transport's buffers.
  // Whether a send that UCX cannot take at once is tried again at each poll, rather than queued.
  bool retries = false;
  bool over_tcp = false;
  bool gathers = false;
  // A longer send is packed into UCX's buffers, or UCX might register its memory behind our back.
  size_t max_unpacked = SIZE_MAX;
  // Where UCX has no event for room in the peer's queue: after this many arrivals without a send,
  // the connection sends a report, which only wakes the peer.
  int report_room_every = 0;
};

// A connection over one UCP endpoint. Each packet or chunk is one eager active message that fits
// one of the transport's segments, so UCX never holds a receiver's memory. Close it before dropping
// it. A Handshake owns it, and then a Link. Used under the engine lock.
class UcxConnection : public RemoteConnection, public std::enable_shared_from_this<UcxConnection> {
 public:
  struct Header {
    uint64_t token = 0;   // Names the receiving connection, since several share a UCP worker.
    uint64_t number = 0;  // UCX does not promise order, so we check it.
    ChunkHeader chunk;    // Left out of packets.
  };
  static constexpr size_t kPacketHeaderSize = offsetof(Header, chunk);
  static constexpr size_t kRoomReportSize = offsetof(Header, number);
  static constexpr unsigned kActiveMessageId = 1;

  // `peer` is needed where a shared worker pairs its endpoints with the peer's, as on RC.
  UcxConnection(std::shared_ptr<UcxWorker> worker, const ConnectionTuning& tuning,
                std::string peer = {});

  std::string address() const override;
  absl::Status Connect(std::string_view peer_address) override REQUIRES_ENGINE;
  size_t max_send_size() const override;
  bool busy() const override { return busy_; }
  void SendPacket(Bytes packet) override REQUIRES_ENGINE { Send(kPacketHeaderSize, packet); }
  void SendChunk(const ChunkHeader& header, Bytes data) override REQUIRES_ENGINE;
  bool gathers() const override { return tuning_.gathers; }
  void GatherChunk(const ChunkHeader& header, const ScatteredBytes& bytes) override REQUIRES_ENGINE;
  void Close(std::function<void()> released) override REQUIRES_ENGINE;

  // For the UcxWorker.
  void Deliver(const Header& header, bool is_chunk, Bytes data) REQUIRES_ENGINE;
  void CountArrival() REQUIRES_ENGINE;
  // Whether the send that was put off has left now, or never will.
  bool Retry() REQUIRES_ENGINE;
  // Whether UCX has let go of a closed connection.
  bool FinishClosing() REQUIRES_ENGINE;

 protected:
  ProgressEngine& engine() const { return worker_->engine(); }
  const std::shared_ptr<UcxWorker>& worker() const { return worker_; }
  ucp_ep_h endpoint() const { return endpoint_; }
  bool usable() const { return !failed_ && !closed_; }
  // Whether a read of the peer's memory is in flight.
  virtual bool reading() const { return false; }
  void Fail(const absl::Status& status) REQUIRES_ENGINE;

 private:
  void Send(size_t header_size, Bytes data, const ScatteredBytes& scattered = {}) REQUIRES_ENGINE;
  // Whether UCX took the send or refused it for good. `busy_` says whether it still reads it.
  bool Post() REQUIRES_ENGINE;
  bool PostAndFindSocket() REQUIRES_ENGINE;
  void ReportRoom() REQUIRES_ENGINE;
  void CloseEndpoint() REQUIRES_ENGINE;
  static void OnSent(void* request, ucs_status_t status, void* self) REQUIRES_ENGINE;
  static void OnEndpointError(void* self, ucp_ep_h endpoint, ucs_status_t status) REQUIRES_ENGINE;

  std::shared_ptr<UcxWorker> worker_;  // Null after UcxWorker::ParkConnection.
  const ConnectionTuning tuning_;
  const std::string peer_;
  const uint64_t token_;
  ucp_ep_h endpoint_ = nullptr;
  Header sending_;  // UCX reads it until the send completes.
  size_t header_size_ = 0;
  Bytes data_;
  ScatteredBytes scattered_;
  uint64_t received_ = 0;
  int arrivals_since_send_ = 0;
  bool busy_ = false;
  bool failed_ = false;
  bool closed_ = false;
  std::function<void()> released_;
  void* close_request_ = nullptr;
  std::optional<UcxTcpSocket> socket_;
  int socket_searches_ = 0;
  int polls_since_close_ = 0;
};

}  // namespace tensorferry
