#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "dataplane/transfer/cuda_ipc_reader.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/link/receive_channel.h"
#include "dataplane/link/send_channel.h"
#include "dataplane/transport/connection.h"
#include "dataplane/wire/envelope.h"
#include "dataplane/wire/frame.h"
#include "tensorferry/path.h"

namespace tensorferry {

// One run of one worker.
struct PeerAddress {
  std::string name;
  uint64_t incarnation = 0;
  std::string address;
  std::string secret = {};  // Lets this worker open a link to that one.
};

struct LinkSettings {
  size_t eager_limit = 0;
  size_t receive_budget = 0;
  // A peer that owes an answer and stays silent this long is taken for frozen.
  Nanos peer_timeout = std::chrono::seconds(5);
  bool allow_staging = true;
};

// With this many transfers under way, the next one's frame waits a round for others to share its
// packet.
inline constexpr uint64_t kCoalesceFrom = 8;

class LinkObserver {
 public:
  virtual ~LinkObserver() = default;
  virtual void OnLinkUp(Link& link) = 0;
  // Its channels have been closed.
  virtual void OnLinkFailed(Link& link, const absl::Status& status) = 0;
  virtual void OnChannelOpened(std::shared_ptr<ReceiveChannel> channel) = 0;
  // Whether anything outside the link's channels is waiting for that peer.
  virtual bool IsWaitingFor(const Link& link) const = 0;
};

// The connection between two workers. It multiplexes channels over a connection, and watches that
// the peer is alive. It is connecting, then up, then failed; the first failure wins and is final.
// Used under the engine's lock.
class Link : public Connection::Listener, public std::enable_shared_from_this<Link> {
 public:
  Link(ProgressEngine& engine, LinkObserver& observer, PeerAddress peer,
       const LinkSettings& settings);

  const PeerAddress& peer() const { return peer_; }
  bool is_up() const { return connection_ != nullptr; }
  bool failed() const { return !failure_.ok(); }
  const Path& path() const { return path_; }
  // Of the messages that have come and not been received.
  uint64_t CountHeldBytes() const;

  // It holds its messages until the link is up.
  std::shared_ptr<SendChannel> OpenChannel(const ChannelRoute& route);

  // Setting up and tearing down.
  void NoteHeardFromPeer() { heard_ = true; }
  void Up(std::shared_ptr<Connection> connection, Path path, uint64_t peer_budget);
  // Asks the peer to close the link once it has read everything before.
  void SayGoodbye();
  // Takes effect before the lock is released.
  void Fail(const absl::Status& status);
  void FailAsLost(std::string_view cause);

  // For channels.
  ProgressEngine& engine() const { return engine_; }
  size_t eager_limit() const { return settings_.eager_limit; }
  uint64_t own_budget() const { return settings_.receive_budget; }
  uint64_t peer_budget() const { return peer_budget_; }
  // A frame that leaves with the next packet, whenever that is.
  FrameWriter Append(FrameType type, uint32_t channel) { return {filling_, type, channel}; }
  // A frame that leaves before the lock is released, or if it may wait, at the next poll.
  FrameWriter Write(FrameType type, uint32_t channel, bool may_wait = false);
  FrameWriter WriteMessage(uint32_t channel, bool may_wait);
  void Flush();
  // Has the channel's acknowledgement written into the next packet, unless it is `listed` already.
  void AddToNextPacket(uint32_t channel, bool& listed);
  // Flushes now, or a moment later if a reply that can carry the acknowledgement is likely.
  void FlushAck();
  void OfferChunks(uint32_t channel);
  RemoteReader* fetcher() const { return connection_->fetcher(); }
  // Null if GPU memory is staged.
  MemoryRegistrar* gpu_pinner();
  bool allows_staging() const { return settings_.allow_staging; }
  // An error if it is staged, and may not be.
  absl::Status CheckMayStage() const;
  // Records that GPU memory is staged from now on.
  void NoteStaging(const absl::Status& cause);
  // Counts pinned memory that waits for the GPU while the result lives. Too much of it pauses the
  // peer's chunks for GPU memory.
  std::shared_ptr<void> CountBacklog(size_t size);
  bool paused() const { return paused_; }
  // A read of the peer's, or of ours, has ended.
  void NoteBulkProgress();
  // Records that memory which should have moved in place is being copied.
  void NoteCopying(const absl::Status& cause);
  // A caller wants back memory that the connection or the peer is using. Closes the link by force
  // if nothing moves for a while and the result has not been dropped.
  std::shared_ptr<void> Reclaim();
  void RemoveSendChannel(uint32_t id);
  void RemoveReceiveChannel(uint32_t id);

  void OnPacket(Bytes packet) override;
  void OnChunk(const ChunkHeader& header, Bytes data) override;
  void OnSendDone() override;
  void OnConnectionFailed(const absl::Status& status) override;

 private:
  // A chunk whose memory is in use.
  struct Lent {
    std::shared_ptr<SendChannel> channel;
    Outgoing* source;  // Null if it is a copy that needs no confirmation.
    std::shared_ptr<void> held;
    uint64_t offered;
  };

  Meters::OfTransport& meters() { return engine_.meters().of(path_.transport); }
  void Return(const Lent& lent);
  bool OnFrame(const FrameHeader& header, FrameReader frame);
  void FailAsMalformed();
  void FlushNextRound();
  void Pump();
  std::optional<size_t> SendPacket();
  std::optional<size_t> SendChunk();
  void GrantGrace();
  void OnReclaimOverdue();
  void CheckLiveness();
  bool HasWork() const;
  void TearDown();

  ProgressEngine& engine_;
  LinkObserver& observer_;
  const PeerAddress peer_;
  const LinkSettings settings_;

  std::shared_ptr<Connection> connection_;
  Path path_;
  uint64_t peer_budget_ = 0;
  absl::Status failure_;
  bool parting_ = false;  // One end has said goodbye.

  std::map<uint32_t, std::shared_ptr<SendChannel>> send_channels_;
  std::map<uint32_t, std::shared_ptr<ReceiveChannel>> receive_channels_;
  uint32_t next_channel_ = 0;

  FrameSplitter splitter_;
  ByteBuffer filling_;
  ByteBuffer sending_;
  size_t sent_ = 0;  // Of sending_.
  size_t frame_bytes_in_a_row_ = 0;
  bool flush_scheduled_ = false;
  bool next_round_scheduled_ = false;

  std::vector<uint32_t> acks_owed_;
  std::optional<Instant> unanswered_since_;
  int quick_replies_ = 0;

  std::deque<uint32_t> streaming_;  // Channels take turns.
  std::optional<Lent> in_lane_;
  std::map<uint64_t, Lent> offers_;
  uint64_t bytes_on_offer_ = 0;
  uint64_t offers_made_ = 0;
  uint64_t offers_received_ = 0;
  bool noted_copying_ = false;
  ByteBuffer scratch_;
  IpcPinner ipc_;
  size_t backlog_ = 0;
  bool paused_peer_ = false;
  bool paused_ = false;
  int reclaims_ = 0;
  int graces_ = 0;
  bool ponged_ = false;
  ProgressEngine::Timer reclaim_timer_;

  bool heard_ = false;
  int silent_checks_ = 0;
  ProgressEngine::Timer liveness_timer_;
};

}  // namespace tensorferry
