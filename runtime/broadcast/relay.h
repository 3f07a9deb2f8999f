#pragma once

#include <deque>
#include <memory>
#include <set>
#include <string>

#include "runtime/broadcast/piece_server.h"
#include "runtime/broadcast/prefix_checksum.h"
#include "runtime/calls/peer_call.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// A receiver's end of a large broadcast. It reads the message in pieces from the source that the
// root names, straight into the receive's destination, and serves those pieces to the next
// receiver. It runs under the engine lock. Its message, its table and its calls share it.
class Relay final : public RelayedPull, public std::enable_shared_from_this<Relay> {
 public:
  Relay(std::shared_ptr<ProgressEngine> engine, std::shared_ptr<SessionPort> port, std::string root,
        IncomingMessage& message, const Payload& destination);

  void Begin() REQUIRES_ENGINE;
  bool started() const override { return started_; }
  bool has_bytes() const override { return available_ > 0; }
  void Release(std::function<void()> done) override REQUIRES_ENGINE;

  // For RelayTable.
  uint64_t relay_id() const { return relay_id_; }
  void OnRead(ServedCall& call) REQUIRES_ENGINE;
  void OnReaderLost(uint64_t member_id) REQUIRES_ENGINE;
  // Stops reading and serving. An unfinished message is then pulled from the root.
  void Close() override REQUIRES_ENGINE;

 private:
  enum class State : uint8_t {
    kReading,
    kServing,  // It has the whole message, and waits for its readers.
    kClosing,  // It waits until no call uses the destination.
    kClosed,
  };
  struct Read {
    std::shared_ptr<PeerCall> call;
    uint64_t end;
    bool ended = false;
  };
  using Continuation = std::function<void(Relay&, const PeerCall&)>;

  void Call(const std::shared_ptr<PeerCall>& call, const std::string& peer, Continuation then)
      REQUIRES_ENGINE;
  void AskRoot(v1::FindRelay::Reason reason) REQUIRES_ENGINE;
  void OnRootAnswered(const PeerCall& call) REQUIRES_ENGINE;
  void ReadMore() REQUIRES_ENGINE;
  void OnPiece(const PeerCall& call) REQUIRES_ENGINE;
  void AbandonReads() REQUIRES_ENGINE;
  bool is_reading() const { return state_ == State::kReading && message_ != nullptr; }
  Nanos patience() const;
  void OnTimer() REQUIRES_ENGINE;
  void FinishIfChecked() REQUIRES_ENGINE;
  void CloseIfUnread() REQUIRES_ENGINE;
  void EndIfFree() REQUIRES_ENGINE;

  const std::shared_ptr<ProgressEngine> engine_;
  const std::shared_ptr<SessionPort> port_;
  const std::string root_;
  const uint64_t relay_id_;
  const std::string key_;  // For status reports.
  const Instant begun_at_ = Now();
  IncomingMessage* message_;  // Until Release.
  const Payload& destination_;
  State state_ = State::kReading;
  ProgressEngine::Timer timer_;
  std::function<void()> on_released_;

  std::shared_ptr<PeerCall> question_;  // To the root, while it is unanswered.
  v1::RelaySource source_;
  std::deque<Read> reads_;  // Of the source, in order.
  size_t calls_ = 0;        // Unfinished ones, abandoned reads included.
  size_t abandoned_ = 0;    // Reads that may still write.
  uint64_t available_ = 0;  // The first bytes, which are in place.
  bool started_ = false;
  bool source_failed_ = false;

  // Another receiver's program may have written its buffer, so what came from one is checked.
  bool needs_check_ = false;
  PrefixChecksum checksum_;
  std::optional<v1::RelaySource> last_answer_;  // To WHOLE.

  PieceServer pieces_{destination_};
  size_t open_reads_ = 0;
  std::set<uint64_t> finished_readers_;
};

}  // namespace tensorferry
