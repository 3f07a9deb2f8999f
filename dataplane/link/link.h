#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "dataplane/backends/mapped/mapped_exporter.h"
#include "dataplane/backends/mapped/mapped_reader.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/link/frame_stream.h"
#include "dataplane/link/lent_chunks.h"
#include "dataplane/link/liveness_monitor.h"
#include "dataplane/link/receive_channel.h"
#include "dataplane/link/send_channel.h"
#include "dataplane/transfer/cuda_ipc_exporter.h"
#include "dataplane/transfer/cuda_ipc_reader.h"
#include "dataplane/transport/connection.h"
#include "dataplane/transport/link_path.h"
#include "dataplane/wire/envelope.h"
#include "dataplane/wire/frame.h"
#include "tensorferry/path.h"

namespace tensorferry {

// One incarnation of one worker.
struct PeerAddress {
  std::string name;
  uint64_t incarnation = 0;
  std::string address;
  std::string secret = {};  // Lets this worker open a link to that one.
};

struct LinkSettings {
  size_t eager_limit = 0;     // A smaller message travels in its frame.
  size_t receive_budget = 0;  // Each channel's credit, in bytes.
  // A peer that owes an answer and stays silent this long is taken for frozen.
  Nanos peer_timeout = std::chrono::seconds(5);
  bool allow_staging = true;
};

// With this many transfers under way, the next one's frame waits until the next poll, so that
// others can share its packet.
inline constexpr uint64_t kCoalesceFrom = 8;

// Whoever owns links. Called under the engine lock.
class LinkObserver {
 public:
  virtual ~LinkObserver() = default;
  // Also when it has a new connection.
  virtual void OnLinkUp(Link& link) REQUIRES_ENGINE = 0;
  // Its channels have been closed.
  virtual void OnLinkFailed(Link& link, const absl::Status& status) REQUIRES_ENGINE = 0;
  virtual void OnChannelOpened(std::shared_ptr<ReceiveChannel> channel) REQUIRES_ENGINE = 0;
  // Whether anything outside the link's channels is waiting for that peer.
  virtual bool IsWaitingFor(const Link& link) const REQUIRES_ENGINE = 0;
};

// Finds a link new connections. Called under the engine lock.
class Reconnector {
 public:
  virtual ~Reconnector() = default;
  // The link waits for Link::Reconnect or Link::Fail.
  virtual void OnDisconnected(const absl::Status& cause) REQUIRES_ENGINE = 0;
  // Asks for a call of Link::NotePeerAlive, by another way than the connection.
  virtual void AskIfAlive() REQUIRES_ENGINE = 0;
};

// Everything that passes between two workers. It packs its channels' frames and chunks onto one
// Connection, and hands those that arrive to their channels. It is connecting, then up, then
// failed; the first failure wins and is final. With a Reconnector it stays up while its connection
// is replaced: its frames go on where they were, and the pulls under way begin again. The
// LinkManager owns it. Used under the engine lock.
class Link final : public Connection::Listener,
                   private LivenessMonitor::Delegate,
                   public std::enable_shared_from_this<Link> {
 public:
  Link(ProgressEngine& engine, LinkObserver& observer, PeerAddress peer,
       const LinkSettings& settings) REQUIRES_ENGINE;

  const PeerAddress& peer() const { return peer_; }
  bool is_up() const { return up_; }
  bool is_connected() const { return connection_ != nullptr && !failed(); }
  // Whether no message is on its way.
  bool idle() const;
  bool degraded() const { return is_connected() && connection_->degraded(); }
  bool failed() const { return !failure_.ok(); }
  Transport transport() const { return path_.report().transport; }
  Path DescribePath() const REQUIRES_ENGINE;
  // The size of the messages that have arrived and not been received.
  uint64_t CountHeldBytes() const;

  // The channel holds its messages until the link is up.
  std::shared_ptr<SendChannel> OpenChannel(const ChannelRoute& route) REQUIRES_ENGINE;

  // Setting up and tearing down.
  void NoteHeardFromPeer() { liveness_.NoteHeard(); }
  void NotePeerAlive() { liveness_.NotePeerAlive(); }
  // Both ends have a `reconnector`, or neither. It must last until the link has failed.
  void Up(std::shared_ptr<Connection> connection, Path path, uint64_t peer_budget,
          Reconnector* reconnector = nullptr) REQUIRES_ENGINE;
  // Drops the connection, without telling the Reconnector.
  void Disconnect() REQUIRES_ENGINE;
  // Replaces the connection, if there still is one. Both ends give the same, new `generation`.
  void Reconnect(std::shared_ptr<Connection> connection, Path path, uint16_t generation)
      REQUIRES_ENGINE;
  // Asks the peer to close the link once it has read everything before.
  void SayGoodbye() REQUIRES_ENGINE;
  // Takes effect before the lock is released.
  void Fail(const absl::Status& status) REQUIRES_ENGINE;
  void FailAsLost(std::string_view cause) override REQUIRES_ENGINE;

  // For channels.
  ProgressEngine& engine() const { return engine_; }
  size_t eager_limit() const { return settings_.eager_limit; }
  uint64_t own_budget() const { return settings_.receive_budget; }
  uint64_t peer_budget() const { return peer_budget_; }
  // A frame that leaves with the next packet, whenever that is.
  FrameWriter Append(FrameType type, uint32_t channel) REQUIRES_ENGINE {
    return frames_.Append(type, channel);
  }
  // A frame that leaves before the lock is released, or if it may wait, at the next poll.
  FrameWriter Write(FrameType type, uint32_t channel, bool may_wait = false) REQUIRES_ENGINE;
  FrameWriter WriteMessage(uint32_t channel, bool may_wait) REQUIRES_ENGINE;
  void Flush() REQUIRES_ENGINE;
  // Adds the channel's acknowledgement to the next packet and sets `listed`, unless that is set.
  void QueueAck(uint32_t channel, bool& listed) REQUIRES_ENGINE;
  // Flushes now, or a moment later if a reply that can carry the acknowledgement is likely.
  void FlushAck() REQUIRES_ENGINE;
  // Gives the channel turns at sending chunks, until it has none ready.
  void ScheduleChunks(uint32_t channel) REQUIRES_ENGINE;
  // No chunk leaves before the frames that have been written so far.
  void KeepChunksBehindFrames() { chunks_from_ = frames_.position(); }
  LinkPath& data_path() { return path_; }
  BulkCarrier* carrier() const { return connection_->carrier(); }
  // What a pull into `destination` says, without the readers whose bits are in `refused`. The link
  // must be connected.
  PullOptions PullOptionsFor(const Payload& destination, uint8_t refused = 0) REQUIRES_ENGINE;
  // Whether a pull was made for the present connection.
  bool IsCurrent(const PullOptions& pull) const {
    return is_connected() && pull.generation == generation_;
  }
  // Whether a call's bytes are read in place here, even if they would fit its frame.
  bool ReadsInPlace(const Payload& payload) const;
  // Counts a piece from or for GPU memory that the carrier or the peer has, until the result is
  // dropped. Their total bounds the staging buffers at both ends.
  MemoryOwner CountStagedPiece(const BulkPiece& piece) REQUIRES_ENGINE;
  bool may_send_staged_piece() const { return staged_in_flight_ < kMaxStagedInFlight; }
  CudaIpcExporter& ipc_exporter() { return ipc_exporter_; }
  // Counts a staging buffer that waits for the GPU, until the result is dropped. Too many of them
  // pause the peer's chunks for GPU memory.
  MemoryOwner CountBacklog(const GpuBuffer& buffer) REQUIRES_ENGINE;
  bool is_backlogged() const { return paused_peer_; }
  bool paused() const { return paused_; }
  // A read of the peer's, or of ours, has ended.
  void NoteBulkProgress() REQUIRES_ENGINE;
  // A caller wants back memory that the connection or the peer is using. Closes the connection by
  // force if nothing moves for a while and the result has not been dropped.
  ReclaimGuard Reclaim() REQUIRES_ENGINE;
  void RemoveSendChannel(uint32_t id) REQUIRES_ENGINE;
  void RemoveReceiveChannel(uint32_t id) REQUIRES_ENGINE;

  void OnPacket(Bytes packet) override REQUIRES_ENGINE;
  void OnChunk(const ChunkHeader& header, Bytes data) override REQUIRES_ENGINE;
  void OnSendDone() override REQUIRES_ENGINE;
  void OnConnectionFailed(const absl::Status& status) override REQUIRES_ENGINE;

 private:
  // Two pieces for each of 8 streams, so that none idles while it waits for an acknowledgement.
  static constexpr size_t kMaxStagedInFlight = 32 << 20;

  bool OnFrame(const FrameHeader& header, FrameReader frame) REQUIRES_ENGINE;
  void Adopt(std::shared_ptr<Connection> connection, Path path) REQUIRES_ENGINE;
  void VoidPulls() REQUIRES_ENGINE;
  void OnConnectionReleased() REQUIRES_ENGINE;
  void FailAsMalformed() REQUIRES_ENGINE;
  void FlushNextRound() REQUIRES_ENGINE;
  void Pump() REQUIRES_ENGINE;
  std::optional<size_t> SendPacket() REQUIRES_ENGINE;
  std::optional<size_t> SendChunk() REQUIRES_ENGINE;
  void ScheduleAllChunks() REQUIRES_ENGINE;
  void PausePeer(bool pause) REQUIRES_ENGINE;
  bool ExpectsAnswer() const override REQUIRES_ENGINE;
  bool HasOpenGrants() const override { return lent_.has_grants(); }
  bool HeardWithin(Nanos span) const override REQUIRES_ENGINE;
  void Ping() override REQUIRES_ENGINE;
  void AskIfAlive() override REQUIRES_ENGINE;
  absl::Status CheckProgress(int calls) override REQUIRES_ENGINE;
  void OnIdle() override REQUIRES_ENGINE;
  void TearDown() REQUIRES_ENGINE;

  ProgressEngine& engine_;
  LinkObserver& observer_;
  const PeerAddress peer_;
  const LinkSettings settings_;

  bool up_ = false;
  Reconnector* reconnector_ = nullptr;
  std::shared_ptr<Connection> connection_;  // Null also between two.
  size_t packet_size_ = 0;                  // Of the latest.
  uint16_t generation_ = 0;
  int closing_ = 0;  // Earlier connections that still use memory. Nothing is sent until they don't.
  bool pulls_to_void_ = false;
  CudaIpcExporter ipc_exporter_{*this};
  CudaIpcReader ipc_reader_{*this};
  MappedExporter mapped_exporter_{*this};
  MappedReader mapped_reader_{*this};
  LinkPath path_;
  LivenessMonitor liveness_;
  uint64_t peer_budget_ = 0;
  absl::Status failure_;
  bool parting_ = false;  // One end has said goodbye.

  std::map<uint32_t, std::shared_ptr<SendChannel>> send_channels_;
  std::map<uint32_t, std::shared_ptr<ReceiveChannel>> receive_channels_;
  uint32_t next_channel_ = 0;

  FrameStream frames_;
  uint64_t chunks_from_ = 0;  // A position in those.
  size_t frame_bytes_in_a_row_ = 0;
  bool flush_scheduled_ = false;
  bool next_round_scheduled_ = false;

  std::vector<uint32_t> acks_owed_;
  std::optional<Instant> unanswered_since_;
  int quick_replies_ = 0;

  std::deque<uint32_t> streaming_;  // Channels take turns.
  LentChunks lent_;
  ByteBuffer scratch_;
  uint64_t grants_received_ = 0;
  size_t staged_in_flight_ = 0;
  size_t backlog_ = 0;
  bool paused_peer_ = false;
  bool paused_ = false;
};

}  // namespace tensorferry
