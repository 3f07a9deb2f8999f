#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string_view>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"

#include "base/recycling.h"
#include "dataplane/engine/gpu_wait.h"
#include "dataplane/transfer/checksum_job.h"
#include "dataplane/transfer/chunker.h"
#include "dataplane/transport/connection.h"
#include "dataplane/wire/envelope.h"
#include "dataplane/wire/payload.h"

namespace tensorferry {

class Link;
class SendChannel;

// A message to send. Its owner keeps it alive until OnSent. Used under the engine lock.
class OutgoingMessage : private BulkSend::Listener {
 public:
  // Called once, when the payload is no longer in use. OK means that the receiver holds it.
  virtual void OnSent(const absl::Status& status, bool may_have_arrived) REQUIRES_ENGINE = 0;

  // Whether its outcome is settled, though OnSent may still wait for the connection.
  bool settled() const { return state_ == State::kFinished; }
  // What it is waiting for, to explain a deadline.
  const char* DescribeWait() const;

  Envelope envelope;
  Payload payload;
  bool urgent = false;   // Whether it may overtake those that wait for room.
  bool relayed = false;  // Whether the receiver gets its bytes without a pull. See RelayedPull.
  std::optional<PullOptions>
      early_pull;  // From the request that it answers. Then it is never eager.

 private:
  friend class SendChannel;

  //  kHeld -> kUnacked ----------------------> kFinished
  //        -> kAnnounced <-> kStreaming -----> kFinished
  // Any state can fail. While anything is reading its memory, OnSent waits.
  enum class State : uint8_t { kHeld, kUnacked, kAnnounced, kStreaming, kFinished };

  struct Outcome {
    absl::Status status;
    bool may_have_arrived;
  };

  // Whether the receiver may have all of its bytes.
  bool may_be_whole() const { return sent_in_full_ || carried_in_full_ || relayed; }
  void OnPiecesArrived() final REQUIRES_ENGINE;
  void OnSourceFailed(const absl::Status& status) final REQUIRES_ENGINE;
  void OnCarrierUnavailable() final REQUIRES_ENGINE;

  State state_ = State::kHeld;
  uint64_t number_ = 0;  // Its place in line while held, and then its sequence.
  uint32_t attempt_ = 0;
  std::unique_ptr<Chunker> chunker_;  // Of this attempt.
  std::unique_ptr<BulkSend> bulk_;    // Likewise, if the link's carrier moves it.
  SendChannel* channel_ = nullptr;    // Set with `bulk_`.
  bool carried_in_full_ = false;      // By a BulkSend of this attempt that has stopped.
  GpuWait stream_wait_;
  std::shared_ptr<ChecksumJob> comparison_;
  bool sent_in_full_ = false;
  int size_class_ = 0;
  int readers_ = 0;  // Chunks that the connection or the peer is reading.
  int packers_ = 0;  // Copies and checksums that the GPU is making of it.
  std::optional<Outcome> outcome_;
  ReclaimGuard reclaim_;
};

// The sending half of one session's messages in one direction over one link. It holds messages
// back while the receiver has no room for them. Its link and its session share it. Used under the
// engine lock.
class SendChannel : public std::enable_shared_from_this<SendChannel> {
 public:
  SendChannel(Link& link, uint32_t id, const ChannelRoute& route)
      : link_(&link), id_(id), route_(route) {}

  bool closed() const { return link_ == nullptr; }
  void Send(OutgoingMessage& message) REQUIRES_ENGINE;
  // Ends an unsettled `message` with `status`, as soon as its payload is free. The receiver is told
  // `for_peer`.
  void Withdraw(OutgoingMessage& message, const absl::Status& status, const absl::Status& for_peer)
      REQUIRES_ENGINE;
  // Likewise for every message, and for the channel.
  void Close(const absl::Status& status, const absl::Status& for_peer) REQUIRES_ENGINE;

  // The pull that a request on this channel can carry for an answer to `destination`, if any.
  std::optional<PullOptions> EarlyPullFor(const Payload& destination) const REQUIRES_ENGINE;

  // For the link.
  void OnLinkUp() REQUIRES_ENGINE;
  void OnLinkFailed(const absl::Status& status) REQUIRES_ENGINE { Shut(status); }
  // The connection is gone. The receiver will pull again what it has not received.
  void VoidPulls() REQUIRES_ENGINE;
  // False if the frame is malformed.
  bool OnFrame(FrameType type, FrameReader& frame) REQUIRES_ENGINE;
  // As Chunker::Next. If it sets `source`, OnChunkRead is due once the chunk is no longer read.
  std::optional<Chunk> NextChunk(Connection& connection, bool may_grant, ByteBuffer& scratch,
                                 OutgoingMessage*& source) REQUIRES_ENGINE;
  void OnChunkRead(OutgoingMessage& source) REQUIRES_ENGINE;
  bool has_chunks() const { return !pulled_.empty(); }
  bool idle() const { return held_.empty() && ends_.empty() && on_wire_.empty(); }

 private:
  friend class OutgoingMessage;
  using Outcome = OutgoingMessage::Outcome;
  using Pulled = std::deque<OutgoingMessage*>;

  void Hold(OutgoingMessage& message);
  void Unhold(OutgoingMessage& message);
  // Transmits the held messages that may now leave.
  void SendHeld() REQUIRES_ENGINE;
  void SendWanted(const Key& key) REQUIRES_ENGINE;
  OutgoingMessage* FirstHeld(std::string_view name, std::optional<int64_t> step) const;
  void Transmit(OutgoingMessage& message, bool wanted) REQUIRES_ENGINE;
  bool OnAck(uint64_t held, uint64_t credit_returned) REQUIRES_ENGINE;
  bool OnAnswer(FrameType type, FrameReader& frame) REQUIRES_ENGINE;
  bool OnPull(OutgoingMessage& message, FrameReader& frame) REQUIRES_ENGINE;
  void BeginAttempt(OutgoingMessage& message, uint32_t attempt, const PullOptions& options,
                    const std::vector<TiedRanges>& ties) REQUIRES_ENGINE;
  void CompareThenStream(OutgoingMessage& message, const std::vector<TiedRanges>& ties)
      REQUIRES_ENGINE;
  void Stream(OutgoingMessage& message, const absl::Status& readiness) REQUIRES_ENGINE;
  static void EndAttempt(OutgoingMessage& message) REQUIRES_ENGINE;
  static void StopCarrying(OutgoingMessage& message) REQUIRES_ENGINE;
  // Where the pulled messages of larger size classes start.
  Pulled::iterator After(int size_class);
  Pulled::iterator FirstUnpaused(const Pulled::iterator& from);
  std::optional<Chunk> ChunkOf(const Pulled::iterator& pulled, Connection& connection,
                               bool may_grant, ByteBuffer& scratch, OutgoingMessage*& source)
      REQUIRES_ENGINE;
  // If the first pulled message is the carrier's, gives it the pieces that are ready. Returns
  // whether that was all of them.
  bool CarryFirst() REQUIRES_ENGINE;
  void SendAsChunks(OutgoingMessage& message) REQUIRES_ENGINE;
  void PrepareGpuPieces() REQUIRES_ENGINE;
  OnGpuReading OnGpuReadingOf(OutgoingMessage& message);
  void OnPacked(OutgoingMessage& message, const absl::Status& status) REQUIRES_ENGINE;
  void FailAtSource(OutgoingMessage& message, const absl::Status& status) REQUIRES_ENGINE;
  static void ReturnIfUnread(OutgoingMessage& message) REQUIRES_ENGINE;
  void ConfirmIfDue(OutgoingMessage& message) REQUIRES_ENGINE;
  void Confirm(OutgoingMessage& message) REQUIRES_ENGINE;
  void Finish(OutgoingMessage& message, Outcome outcome) REQUIRES_ENGINE;
  void Fail(OutgoingMessage& message, const absl::Status& status) REQUIRES_ENGINE;
  void Shut(const absl::Status& status) REQUIRES_ENGINE;
  bool has_credit() const;

  Link* link_;  // Null once closed.
  const uint32_t id_;
  const ChannelRoute route_;

  // Not sent yet, by place in line.
  RecyclingMap<uint64_t, OutgoingMessage*> held_;
  std::set<std::tuple<std::string_view, int64_t, uint64_t>> held_by_key_;
  RecyclingMap<uint64_t, OutgoingMessage*> ends_;  // Ends of streams, which need no credit.
  std::set<std::pair<std::string_view, uint64_t>> ends_by_name_;
  std::set<uint64_t> due_ends_;  // Ends to check: each leaves once none of its name is held.
  uint64_t next_urgent_place_ = 0;
  uint64_t next_place_ = uint64_t{1} << 62;

  uint64_t credit_spent_ = 0;
  uint64_t credit_returned_ = 0;
  bool blocked_ = false;
  absl::flat_hash_set<Key> wanted_;

  // Sent, by sequence.
  RecyclingMap<uint64_t, OutgoingMessage*> on_wire_;
  uint64_t next_sequence_ = 0;
  uint64_t acked_ = 0;
  // Pulled messages that have chunks left, and need not wait for a CUDA stream. They are in order
  // of size class. The classes take turns, so that a small message never waits for a huge one, and
  // each goes in the order of its pulls, so that messages of one size do not all finish last.
  Pulled pulled_;
  int last_served_class_ = 0;
};

}  // namespace tensorferry
