#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"

#include "dataplane/engine/progress_engine.h"
#include "dataplane/link/receive_channel.h"
#include "runtime/rendezvous/peer.h"
#include "runtime/rendezvous/receive_operation.h"

namespace tensorferry {

// Pairs one session's arrived messages with its posted receives: the oldest with the oldest, for
// each key and source. Used under the engine's lock.
class MatchTable {
 public:
  // `anyone` is the peer of the receives that take from any source.
  MatchTable(ProgressEngine& engine, Peer& anyone);

  void Post(ReceiveOperation& receive);
  // Fails the receive. Its message, if it has one, fails too only if it cannot be put back.
  void Cancel(ReceiveOperation& receive, const absl::Status& status, const absl::Status& for_peer);

  // Ends an needs_rematch receive with `status`, and keeps its message however much of it has come.
  void Withdraw(ReceiveOperation& receive, const absl::Status& status);
  // Gives what a finished receive took its old position in line: a message, a loss or an end.
  void PutBack(ReceiveOperation& receive, Peer& source, ByteBuffer bytes);
  void Arrive(Peer& source, std::unique_ptr<Arrival> arrival);
  void OnLanded(Peer& source, Arrival& arrival);
  void OnLandingFailed(Peer& source, Arrival& arrival, const absl::Status& status);
  void OnWithdrawn(Peer& source, Arrival& arrival, const absl::Status& status);
  void OnSenderBlocked(Peer& source);

  // Makes the matches that were put off.
  void Rematch();
  // The name has a new holder, whose streams are open. An end that still has messages before it
  // is told once, after them.
  void ReopenStreams(Peer& source);
  // Later messages for which no receive waits are rejected with `for_peer`.
  void StopHolding(absl::Status for_peer) { refusal_ = std::move(for_peer); }
  // Rejects the unreceived messages of one step, or of all.
  void Drop(std::optional<int64_t> step, const absl::Status& for_peer);

 private:
  // A source and a ticket. Tickets rise with time, so each source's entries form a queue.
  using Position = std::pair<Peer*, uint64_t>;
  using Receives = RecyclingMap<Position, ReceiveOperation*>;
  using Arrivals = RecyclingMap<Position, std::unique_ptr<Arrival>>;

  // Everything on one key. Unless it is needs_rematch, no waiting receive accepts any arrived
  // message.
  struct Slot {
    Arrivals arrived;
    Receives waiting;
    Receives receiving;  // At their messages' places.
    bool needs_rematch = false;
  };
  using Slots = absl::node_hash_map<Key, Slot, absl::Hash<Key>, std::equal_to<>,
                                    RecyclingAllocator<std::pair<const Key, Slot>>>;

  struct StreamEnd {
    size_t unreceived = 0;  // Messages before the mark, at all steps.
    bool told_anyone = false;
    bool told_by_name = false;
  };

  Slots::iterator FindOrAdd(const Key& key);
  // At every step.
  std::vector<Slots::value_type*> SlotsNamed(const std::string& name);

  void ServeOrWait(Slot& slot, ReceiveOperation& receive);
  Arrivals::iterator OldestFor(Slot& slot, const ReceiveOperation& receive);
  Receives::iterator OldestFor(Slot& slot, Peer& source, const Envelope& envelope);
  // Takes `arrival` unless the receive fails on it.
  void Match(Slot& slot, ReceiveOperation& receive, Peer& source,
             std::unique_ptr<Arrival>& arrival);
  static void NoteTaken(ReceiveOperation& receive, Peer& source, Arrival& arrival);
  static void NoteEndTaken(ReceiveOperation& receive, const Position& position);
  static void MarkOvertaken(Slot& slot, const Position& delivered);
  static bool CanRewind(const Slot& slot, Receives::const_iterator first);
  void Rewind(Slots::value_type& entry, Receives::iterator first, Receives::iterator last);
  void EndReceiving(Slot& slot, Receives::iterator receiving, const absl::Status& status);

  void OnEnd(Peer& source, const std::string& name);
  StreamEnd* FindEnd(Peer& source, const std::string& name);
  bool ServeEnd(ReceiveOperation& receive);
  // `next_ticket` is of the message that the receive would take otherwise.
  bool ServeEarlierEnd(ReceiveOperation& receive, uint64_t next_ticket);
  void OnMessageRemoved(Peer& source, const std::string& name);

  void ScheduleRematch(Slots::value_type& entry);
  void ScheduleRematchOfName(const std::string& name);
  // Call after every change to a slot. May erase it.
  void OnSlotChanged(Slots::iterator entry);
  void UpdateWanted(Peer& source, const Slots::value_type& entry);

  ProgressEngine& engine_;
  Peer& anyone_;
  absl::Status refusal_;
  Slots slots_;
  // Kept only once a stream has ended among many keys, since every message would pay for it.
  std::set<std::pair<std::string_view, Slots::value_type*>> slots_by_name_;
  uint64_t last_ticket_ = 0;
  absl::flat_hash_map<std::string, std::map<Peer*, StreamEnd>> ends_;
  std::multimap<std::string, Position> earlier_ends_;
  std::set<Peer*> blocked_;
  std::vector<Key> rematch_keys_;
  ProgressEngine::Timer rematch_timer_;
};

}  // namespace tensorferry
