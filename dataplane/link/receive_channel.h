#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"

#include "base/recycling.h"
#include "dataplane/engine/gpu_wait.h"
#include "dataplane/transfer/destination_writer.h"
#include "dataplane/transport/connection.h"
#include "dataplane/wire/envelope.h"
#include "dataplane/wire/payload.h"
#include "tensorferry/path.h"

namespace tensorferry {

class Inbox;
class Link;
class ReceiveChannel;

// Brings a broadcast's bytes from other receivers, in place of a pull. Unless it is released first,
// it ends with the message's OnRelayed or OnRelayFailed.
class RelayedPull {
 public:
  virtual ~RelayedPull() = default;
  // Whether it may have written anything. If not, Release frees the destination at once.
  virtual bool started() const = 0;
  // Whether any piece of the message has arrived.
  virtual bool has_bytes() const = 0;
  // Calls `done` once nothing reads or writes the destination.
  virtual void Release(std::function<void()> done) REQUIRES_ENGINE = 0;
  // Sends its readers elsewhere, rather than wait for them.
  virtual void Close() REQUIRES_ENGINE = 0;
};

// A message that reached this worker: with its bytes if it is eager, or else only announced.
// Its Inbox owns it, and dropping it returns its credit. Used under the engine lock.
class IncomingMessage final : public Recycled<IncomingMessage>, private BulkReceive::Listener {
 public:
  IncomingMessage(ProgressEngine& engine, std::shared_ptr<ReceiveChannel> channel,
                  Envelope&& envelope, uint64_t sequence, uint64_t cost)
      : envelope(std::move(envelope)),
        engine_(engine),
        channel_(std::move(channel)),
        sequence_(sequence),
        cost_(cost) {}
  // A message that was received and is put back. It is eager, has no channel and takes no credit.
  IncomingMessage(ProgressEngine& engine, Envelope&& envelope, ByteBuffer bytes, Inbox& inbox);
  ~IncomingMessage() override;
  IncomingMessage(const IncomingMessage&) = delete;
  IncomingMessage& operator=(const IncomingMessage&) = delete;

  bool eager() const { return eager_; }
  bool channel_closed() const;
  // An eager message's bytes. They outlive Inbox::OnArrival only after KeepBytes.
  Bytes bytes() const { return bytes_; }
  void KeepBytes();

  // Has the bytes written to `destination`, until Inbox::OnReceived or OnReceiveFailed.
  void Pull(const Payload& destination) REQUIRES_ENGINE;
  // Whether the pull has written anything.
  bool started() const {
    return spool_ == nullptr &&
           (taken_ > 0 || began_again_ || writer_ != nullptr ||
            (bulk_ != nullptr && bulk_->started()) || (relay_ != nullptr && relay_->started()));
  }
  // Whether it has asked a relay for bytes, and none have come.
  bool waits_for_relay() const {
    return relay_ != nullptr && relay_->started() && !relay_->has_bytes();
  }
  const std::shared_ptr<RelayedPull>& relay() const { return relay_; }
  bool waits_for_stream() const { return stream_wait_.active(); }
  // Undoes a pull that has not started.
  void Unpull() REQUIRES_ENGINE;
  // Undoes any pull. It calls `done` as ReleaseDestination does, and can be pulled again at once.
  // The bytes then come into a buffer of its own if there is room, since pulls that are each undone
  // part-way would otherwise never get to the end.
  void Rewind(std::function<void(const absl::Status&)> done) REQUIRES_ENGINE;
  // Calls `done` once nothing writes the destination any more, with how the last writes went. Drop
  // the message afterwards.
  void ReleaseDestination(std::function<void(const absl::Status&)> done) REQUIRES_ENGINE;
  // Fails the send, unless it has been acknowledged. Drop the message afterwards.
  void Reject(const absl::Status& status) REQUIRES_ENGINE;

  // For its RelayedPull: the bytes are in place, or must be pulled from the sender after all.
  void OnRelayed() REQUIRES_ENGINE;
  void OnRelayFailed() REQUIRES_ENGINE;

  Envelope envelope;
  Instant arrived_at;   // For the inbox.
  uint64_t ticket = 0;  // For the inbox: its place in the order of arrival.
  absl::Status lost;    // For the inbox: if not OK, the error that its receive ends with.

 private:
  friend class ReceiveChannel;

  void OnDestinationFree(const absl::Status& status) REQUIRES_ENGINE;
  void RequestBytes() REQUIRES_ENGINE;
  // Drops this attempt, and pulls again once the reads that nobody will confirm have ended.
  void BeginAgain() REQUIRES_ENGINE;
  DestinationWriter& writer() REQUIRES_ENGINE;
  void StartSpooling() REQUIRES_ENGINE;
  void OnSpooled() REQUIRES_ENGINE;
  // Whether its channel still wants the bytes of this attempt.
  bool is_pulled() const;
  void OnStaged(StagedBytes bytes) override REQUIRES_ENGINE;
  void OnWhole(bool needs_confirmation) override REQUIRES_ENGINE;
  void OnDestinationFailed(const absl::Status& status) override REQUIRES_ENGINE;

  ProgressEngine& engine_;
  const std::shared_ptr<ReceiveChannel> channel_;
  const uint64_t sequence_;
  const uint64_t cost_;
  bool eager_ = false;
  Bytes bytes_;
  ByteBuffer kept_;
  const Payload* destination_ = nullptr;
  std::unique_ptr<Payload> spool_;  // Of `kept_`, while that is the destination.
  const Payload* after_spool_ = nullptr;
  uint32_t attempt_ = 0;
  std::optional<PullOptions> early_pull_;  // Attempt 1, which the sender has begun by itself.
  bool pull_owed_ = false;                 // Until the link has a connection again.
  bool began_again_ = false;               // After an attempt that wrote something.
  uint64_t taken_ = 0;                     // Bytes of this attempt that are written or being read.
  ByteBuffer grant_start_;                 // Of a grant whose last chunk has not come.
  std::unique_ptr<BulkReceive> bulk_;  // Set while the link's carrier may write the destination.
  std::shared_ptr<RelayedPull> relay_;
  bool may_relay_ = true;
  bool bulk_confirmed_ = false;
  bool awaits_confirmation_ = false;
  uint8_t refused_readers_ = 0;     // A bit for each ReadMechanism that this pull has given up.
  Instant first_refusal_ = kNever;  // Of a grant.
  std::shared_ptr<DestinationWriter> writer_;
  GpuWait stream_wait_;
  Inbox* inbox_ = nullptr;  // An eager message may outlive its channel.
};

// Takes one channel's messages. Called under the engine lock.
class Inbox {
 public:
  virtual ~Inbox() = default;
  virtual void OnArrival(std::unique_ptr<IncomingMessage> arrival) REQUIRES_ENGINE = 0;
  // After either of these the message can no longer be pulled.
  virtual void OnReceived(IncomingMessage& arrival) REQUIRES_ENGINE = 0;
  virtual void OnWithdrawn(IncomingMessage& arrival, const absl::Status& status)
      REQUIRES_ENGINE = 0;
  // The destination cannot take the bytes. Undo the pull or reject the message.
  virtual void OnReceiveFailed(IncomingMessage& arrival, const absl::Status& status)
      REQUIRES_ENGINE = 0;
  // For a pulled message that has a `relay_id`. With null, the bytes come from the sender.
  virtual std::shared_ptr<RelayedPull> StartRelay(IncomingMessage& /*arrival*/,
                                                  const Payload& /*destination*/) REQUIRES_ENGINE {
    return nullptr;
  }
  // The sender is out of credit: tell it which keys receives wait for.
  virtual void OnSenderBlocked() REQUIRES_ENGINE = 0;
  virtual void OnSenderClosed(const absl::Status& status) REQUIRES_ENGINE = 0;
};

// The receiving half of a SendChannel. Until it is attached to an inbox it holds messages without
// acknowledging them. Its link and its messages share it. Used under the engine lock.
class ReceiveChannel : public std::enable_shared_from_this<ReceiveChannel> {
 public:
  ReceiveChannel(Link& link, uint32_t id, const ChannelRoute& route);

  bool closed() const { return link_ == nullptr; }
  const ChannelRoute& route() const { return route_; }
  uint64_t peer_incarnation() const { return peer_incarnation_; }
  Transport transport() const { return transport_; }
  uint64_t held_bytes() const { return credit_taken_ - credit_freed_; }

  // The inbox must outlive the channel or refuse it first.
  void Attach(Inbox& inbox) REQUIRES_ENGINE;
  // Withdraws what is announced with `status`, and fails the sender's messages with `for_peer`.
  void Refuse(const absl::Status& status, const absl::Status& for_peer) REQUIRES_ENGINE;

  bool sender_blocked() const { return sender_blocked_; }
  // While the sender is blocked, a wanted key's next message is announced without credit.
  void SetWanted(const Key& key, bool wanted) REQUIRES_ENGINE;

  // For the link. The first two return false if the input is malformed.
  bool OnFrame(FrameType type, FrameReader& frame) REQUIRES_ENGINE;
  bool OnChunk(const ChunkHeader& header, Bytes data, const GrantHold& grant) REQUIRES_ENGINE;
  void OnLinkFailed(const absl::Status& status) REQUIRES_ENGINE { Shut(status); }
  // The connection is gone, and with it the pulls under way. They are made again on the next.
  void VoidPulls() REQUIRES_ENGINE;
  void OnReconnected() REQUIRES_ENGINE;
  void WriteAck() REQUIRES_ENGINE;
  bool idle() const { return announced_.empty(); }

 private:
  friend class IncomingMessage;

  bool OnMessage(FrameReader& frame) REQUIRES_ENGINE;
  void CheckIfSenderBlocked() REQUIRES_ENGINE;
  // Whether so many earlier messages are being received that this pull can share a later packet.
  bool IsBusyBefore(uint64_t sequence) const;
  IncomingMessage* PulledIn(uint64_t sequence, uint32_t attempt) const;
  // After a reader refused a grant.
  void PullAgain(IncomingMessage& arrival, ReadMechanism mechanism,
                 const RemoteReader::Started& refusal) REQUIRES_ENGINE;
  void FinishIfWhole(IncomingMessage& arrival) REQUIRES_ENGINE;
  void Withdraw(IncomingMessage& arrival, const absl::Status& status) REQUIRES_ENGINE;
  void Forget(const IncomingMessage& arrival) REQUIRES_ENGINE;
  void OweAck(bool for_message) REQUIRES_ENGINE;
  void Shut(const absl::Status& status) REQUIRES_ENGINE;

  Link* link_;  // Null once closed.
  ProgressEngine& engine_;
  const uint32_t id_;
  const ChannelRoute route_;
  const uint64_t peer_incarnation_;
  Transport transport_;
  Inbox* inbox_ = nullptr;

  uint64_t next_sequence_ = 0;
  std::map<uint64_t, std::unique_ptr<IncomingMessage>> unattached_;  // Until Attach.
  RecyclingMap<uint64_t, IncomingMessage*> announced_;

  bool ack_owed_ = false;
  uint64_t credit_freed_ = 0;
  uint64_t credit_reported_ = 0;
  uint64_t credit_taken_ = 0;

  bool sender_waits_ = false;    // For credit.
  bool sender_blocked_ = false;  // And unreceived messages hold half of it or more.
  absl::flat_hash_set<Key> wanted_;
};

}  // namespace tensorferry
