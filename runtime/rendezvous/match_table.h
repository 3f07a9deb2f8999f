#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"

#include "dataplane/engine/progress_engine.h"
#include "dataplane/link/receive_channel.h"
#include "runtime/rendezvous/peer.h"
#include "runtime/rendezvous/receive_operation.h"

namespace tensorferry {

// Matches one session's arrived messages with its posted receives: oldest with oldest, for each key
// and source. The session's Rendezvous owns it and uses it under the engine lock.
class MatchTable {
 public:
  // `anyone` is the peer of the receives that take from any source.
  MatchTable(ProgressEngine& engine, Peer& anyone);

  void Post(ReceiveOperation& receive) REQUIRES_ENGINE;
  // Fails the receive. A matched message is requeued if possible, and otherwise rejected.
  void Cancel(ReceiveOperation& receive, const absl::Status& status, const absl::Status& for_peer)
      REQUIRES_ENGINE;
  // Like Cancel, but always requeues the message, however much of it has been received.
  void Withdraw(ReceiveOperation& receive, const absl::Status& status) REQUIRES_ENGINE;
  // Requeues what a finished receive took (a message, a loss or an end of stream) where it was.
  void PutBack(ReceiveOperation& receive, Peer& source, ByteBuffer bytes) REQUIRES_ENGINE;

  // What a peer's Inbox passes on.
  void Arrive(Peer& source, std::unique_ptr<IncomingMessage> arrival) REQUIRES_ENGINE;
  void OnReceived(Peer& source, IncomingMessage& arrival) REQUIRES_ENGINE;
  void OnReceiveFailed(Peer& source, IncomingMessage& arrival, const absl::Status& status)
      REQUIRES_ENGINE;
  void OnWithdrawn(Peer& source, IncomingMessage& arrival, const absl::Status& status)
      REQUIRES_ENGINE;
  void OnSenderBlocked(Peer& source) REQUIRES_ENGINE;

  // Makes the matches that ScheduleRematch put off.
  void Rematch() REQUIRES_ENGINE;
  // The source has rejoined. If a stream that it ended has unread messages, the receiver gets those
  // and then one end-of-stream status.
  void ReopenStreams(Peer& source) REQUIRES_ENGINE;
  // From now on, a message for which no receive waits is rejected with `for_peer`.
  void StopHolding(absl::Status for_peer) REQUIRES_ENGINE { refusal_ = std::move(for_peer); }
  // Rejects the unreceived messages of one step, or of all.
  void Drop(std::optional<int64_t> step, const absl::Status& for_peer) REQUIRES_ENGINE;

  // For peers that are gone, and of which no message is left.
  void Forget(const absl::flat_hash_set<const Peer*>& sources) REQUIRES_ENGINE;

  // The sources of the messages that are unreceived or being received.
  absl::flat_hash_set<const Peer*> Sources() const REQUIRES_ENGINE;

  using UnreceivedVisitor =
      absl::FunctionRef<void(const Peer& source, const Envelope&, Instant arrived_at)>;
  void ForEachUnreceived(UnreceivedVisitor visit) const REQUIRES_ENGINE;
  // Names an unreceived message that the receive may have been meant for. Empty if there is none.
  std::string DescribeNearMiss(const ReceiveOperation& receive) REQUIRES_ENGINE;

 private:
  // A source and a ticket. Tickets rise with time, so each source's entries form a queue.
  using Position = std::pair<Peer*, uint64_t>;
  using Receives = RecyclingMap<Position, ReceiveOperation*>;
  using Arrivals = RecyclingMap<Position, std::unique_ptr<IncomingMessage>>;

  // Everything on one key. Unless `needs_rematch`, no waiting receive accepts any arrived message.
  struct Slot {
    Arrivals arrived;
    Receives waiting;
    Receives receiving;  // Matched and awaiting bytes, at their messages' positions.
    bool needs_rematch = false;
  };
  using Slots = absl::node_hash_map<Key, Slot, absl::Hash<Key>, std::equal_to<>,
                                    RecyclingAllocator<std::pair<const Key, Slot>>>;
  using Entry = Slots::value_type;

  struct StreamEnd {
    size_t unreceived = 0;      // Messages before the end, at all steps.
    bool told_anyone = false;   // A receive from any source has got the end.
    bool told_by_name = false;  // A receive that names the source has.
    uint64_t ticket = 0;        // Of its latest entry in `drained_ends_`.
  };

  Slots::iterator FindOrAdd(const Key& key) REQUIRES_ENGINE;
  std::vector<Entry*> SlotsNamed(const std::string& name) REQUIRES_ENGINE;  // At every step.

  void ServeOrWait(Slot& slot, ReceiveOperation& receive) REQUIRES_ENGINE;
  Arrivals::iterator OldestFor(Slot& slot, const ReceiveOperation& receive) REQUIRES_ENGINE;
  Receives::iterator OldestFor(Slot& slot, Peer& source, const Envelope& envelope) REQUIRES_ENGINE;
  // Takes `arrival` unless the receive fails on it.
  void Match(Slot& slot, ReceiveOperation& receive, Peer& source,
             std::unique_ptr<IncomingMessage>& arrival) REQUIRES_ENGINE;
  static void NoteTaken(ReceiveOperation& receive, Peer& source, IncomingMessage& arrival)
      REQUIRES_ENGINE;
  static void NoteEndTaken(ReceiveOperation& receive, const Position& position) REQUIRES_ENGINE;
  static void MarkOvertaken(Slot& slot, const Position& delivered) REQUIRES_ENGINE;
  static bool CanRewind(const Slot& slot, Receives::const_iterator first) REQUIRES_ENGINE;
  void Rewind(Entry& entry, Receives::iterator first, Receives::iterator last) REQUIRES_ENGINE;
  void RewindAfter(Entry& entry, const Position& position) REQUIRES_ENGINE;
  void EndReceiving(Slot& slot, Receives::iterator match, const absl::Status& status)
      REQUIRES_ENGINE;

  void OnEnd(Peer& source, const std::string& name) REQUIRES_ENGINE;
  StreamEnd* FindEnd(Peer& source, const std::string& name) REQUIRES_ENGINE;
  void OnDrained(Peer& source, const std::string& name, StreamEnd& end) REQUIRES_ENGINE;
  void ForgetOldEnds() REQUIRES_ENGINE;
  bool ServeEnd(ReceiveOperation& receive) REQUIRES_ENGINE;
  // `next_ticket` belongs to the message that the receive would take otherwise.
  bool ServeEarlierEnd(ReceiveOperation& receive, uint64_t next_ticket) REQUIRES_ENGINE;
  void OnMessageRemoved(Peer& source, const std::string& name) REQUIRES_ENGINE;

  void ScheduleRematch(Entry& entry) REQUIRES_ENGINE;
  void ScheduleRematchOfName(const std::string& name) REQUIRES_ENGINE;
  // Must follow every change to a slot. Erases the slot if it is empty.
  void OnSlotChanged(Slots::iterator entry) REQUIRES_ENGINE;
  void UpdateWanted(Peer& source, const Entry& entry) REQUIRES_ENGINE;

  ProgressEngine& engine_;
  Peer& anyone_;
  absl::Status refusal_;
  Slots slots_;
  // Kept only once a stream has ended among many keys, since every message would pay for it.
  std::set<std::pair<std::string_view, Entry*>> slots_by_name_;
  uint64_t last_ticket_ = 0;
  absl::flat_hash_map<std::string, std::map<Peer*, StreamEnd>> ends_;
  // The ends that no unreceived message comes before, oldest first. Only those may be forgotten.
  std::deque<std::pair<std::string, Position>> drained_ends_;
  std::multimap<std::string, Position> earlier_ends_;  // Still to deliver, of reopened streams.
  std::set<Peer*> blocked_;                            // Senders that are out of credit.
  std::vector<Key> unreceived_keys_;                   // Some of them, for near misses.
  Instant unreceived_listed_at_;
  std::vector<Key> rematch_keys_;
  ProgressEngine::Timer rematch_timer_;
};

}  // namespace tensorferry
