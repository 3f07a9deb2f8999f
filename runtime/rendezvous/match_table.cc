#include "runtime/rendezvous/match_table.h"

#include <algorithm>
#include <limits>

#include "base/status.h"

namespace tensorferry {
namespace {

constexpr uint64_t kLastTicket = std::numeric_limits<uint64_t>::max();
constexpr size_t kManyKeys = 32;

// The oldest of `source`'s entries that `accept` takes.
template <typename Map, typename Accept>
auto FirstOf(Map& map, Peer* source, Accept accept) REQUIRES_ENGINE {
  for (auto next = map.lower_bound({source, 0}); next != map.end() && next->first.first == source;
       ++next) {
    if (accept(*next->second)) return next;
  }
  return map.end();
}

template <typename Map, typename Iterator>
Iterator Older(Map& map, Iterator a, Iterator b) {
  return b == map.end() || (a != map.end() && a->first.second < b->first.second) ? a : b;
}

template <typename Map>
size_t CountOf(const Map& map, Peer* source) {
  return std::distance(map.lower_bound({source, 0}), map.upper_bound({source, kLastTicket}));
}

// Whether `source` has an entry with a ticket after `ticket`.
template <typename Map>
bool HasAfter(const Map& map, Peer* source, uint64_t ticket) {
  const auto next = map.upper_bound({source, ticket});
  return next != map.end() && next->first.first == source;
}

}  // namespace

MatchTable::MatchTable(ProgressEngine& engine, Peer& anyone)
    : engine_(engine),
      anyone_(anyone),
      rematch_timer_(engine, [this]() REQUIRES_ENGINE { Rematch(); }) {}

MatchTable::Slots::iterator MatchTable::FindOrAdd(const Key& key) {
  const auto [entry, is_new] = slots_.try_emplace(key);
  if (is_new && !slots_by_name_.empty()) slots_by_name_.emplace(entry->first.name, &*entry);
  return entry;
}

std::vector<MatchTable::Entry*> MatchTable::SlotsNamed(const std::string& name) {
  if (slots_by_name_.empty()) {
    for (auto& entry : slots_) slots_by_name_.emplace(entry.first.name, &entry);
  }
  std::vector<Entry*> named;
  for (auto next = slots_by_name_.lower_bound({name, nullptr});
       next != slots_by_name_.end() && next->first == name; ++next) {
    named.push_back(next->second);
  }
  if (slots_.size() < kManyKeys) slots_by_name_.clear();
  return named;
}

// Matching.

void MatchTable::Post(ReceiveOperation& receive) {
  const auto entry = FindOrAdd(receive.key());
  receive.ticket_ = ++last_ticket_;
  ServeOrWait(entry->second, receive);
  OnSlotChanged(entry);
}

void MatchTable::ServeOrWait(Slot& slot, ReceiveOperation& receive) {
  if (!slot.needs_rematch) {
    const auto found = OldestFor(slot, receive);
    if (ServeEarlierEnd(receive, found != slot.arrived.end() ? found->first.second : kLastTicket))
      return;
    if (found != slot.arrived.end()) {
      Match(slot, receive, *found->first.first, found->second);
      if (found->second == nullptr) slot.arrived.erase(found);
      return;
    }
    if (ServeEnd(receive)) return;
  }
  slot.waiting.emplace(Position{&receive.peer(), receive.ticket_}, &receive);
}

void MatchTable::Arrive(Peer& source, std::unique_ptr<IncomingMessage> arrival) {
  const Key& key = arrival->envelope.key;
  if (arrival->envelope.kind == Envelope::Kind::kEndOfStream) return OnEnd(source, key.name);
  const auto entry = FindOrAdd(key);
  Slot& slot = entry->second;
  arrival->ticket = ++last_ticket_;
  arrival->arrived_at = engine_.polled_at();
  while (arrival != nullptr && !slot.needs_rematch) {
    const auto found = OldestFor(slot, source, arrival->envelope);
    if (found == slot.waiting.end()) break;
    Match(slot, *slot.waiting.extract(found).mapped(), source, arrival);
  }
  if (arrival != nullptr && !refusal_.ok() && !slot.needs_rematch) {
    arrival->Reject(refusal_);
  } else if (arrival != nullptr) {
    arrival->KeepBytes();
    arrival->arrived_at = Now();
    const Position position{&source, arrival->ticket};
    slot.arrived.emplace(position, std::move(arrival));
  }
  OnSlotChanged(entry);
}

MatchTable::Arrivals::iterator MatchTable::OldestFor(Slot& slot, const ReceiveOperation& receive) {
  const auto accept = [&](const IncomingMessage& arrival)
                          REQUIRES_ENGINE { return receive.Accepts(arrival.envelope); };
  Arrivals& arrived = slot.arrived;
  if (&receive.peer() != &anyone_) return FirstOf(arrived, &receive.peer(), accept);
  auto oldest = arrived.end();
  for (auto queue = arrived.begin(); queue != arrived.end();
       queue = arrived.upper_bound({queue->first.first, kLastTicket})) {
    if (!receive.TakesFrom(*queue->first.first)) continue;
    oldest = Older(arrived, oldest, FirstOf(arrived, queue->first.first, accept));
  }
  return oldest;
}

MatchTable::Receives::iterator MatchTable::OldestFor(Slot& slot, Peer& source,
                                                     const Envelope& envelope) {
  const auto accept = [&](const ReceiveOperation& receive) REQUIRES_ENGINE {
    return receive.TakesFrom(source) && receive.Accepts(envelope);
  };
  return Older(slot.waiting, FirstOf(slot.waiting, &source, accept),
               FirstOf(slot.waiting, &anyone_, accept));
}

void MatchTable::Match(Slot& slot, ReceiveOperation& receive, Peer& source,
                       std::unique_ptr<IncomingMessage>& arrival) {
  if (arrival->lost.ok()) {
    absl::Status status = receive.Prepare(source, arrival->envelope);
    if (status.ok() && arrival->eager()) status = receive.payload_.CheckWritable(arrival->bytes());
    if (!status.ok()) return receive.Complete(status);
  }
  const Position position{&source, arrival->ticket};
  const bool at_once = arrival->eager() && receive.payload_.at_hand();
  if (arrival->lost.ok() && !at_once) {
    arrival->Pull(receive.payload_);
    receive.matched_ = std::move(arrival);
    receive.matched_from_ = &source;
    slot.receiving.emplace(position, &receive);
    return;
  }
  receive.payload_.Unpack(0, arrival->bytes());
  MarkOvertaken(slot, position);
  OnMessageRemoved(source, receive.key().name);
  NoteTaken(receive, source, *arrival);
  receive.Complete(std::exchange(arrival, nullptr)->lost);
}

void MatchTable::NoteTaken(ReceiveOperation& receive, Peer& source, IncomingMessage& arrival) {
  receive.source_ = source.weak_from_this();
  receive.message_ticket_ = arrival.ticket;
  receive.envelope_ = std::move(arrival.envelope);
}

void MatchTable::OnReceived(Peer& source, IncomingMessage& arrival) {
  const auto entry = slots_.find(arrival.envelope.key);
  const Position position{&source, arrival.ticket};
  MarkOvertaken(entry->second, position);
  const auto receiving = entry->second.receiving.find(position);
  NoteTaken(*receiving->second, source, arrival);
  EndReceiving(entry->second, receiving, absl::OkStatus());
  OnSlotChanged(entry);
}

void MatchTable::OnReceiveFailed(Peer& source, IncomingMessage& arrival,
                                 const absl::Status& status) {
  Cancel(*slots_.at(arrival.envelope.key).receiving.at({&source, arrival.ticket}), status,
         WithContext("the receiver failed", status));
}

void MatchTable::EndReceiving(Slot& slot, Receives::iterator match, const absl::Status& status) {
  ReceiveOperation& receive = *slot.receiving.extract(match).mapped();
  OnMessageRemoved(*receive.matched_from_, receive.key().name);
  receive.Complete(status);
}

// Undoing a match. Every later match on the key is undone too, to keep the order.

void MatchTable::MarkOvertaken(Slot& slot, const Position& delivered) {
  for (auto earlier = std::make_reverse_iterator(slot.receiving.lower_bound(delivered));
       earlier != slot.receiving.rend() && earlier->first.first == delivered.first; ++earlier) {
    if (std::exchange(earlier->second->overtaken_, true)) return;
  }
}

bool MatchTable::CanRewind(const Slot& slot, Receives::const_iterator first) {
  return std::none_of(first, slot.receiving.upper_bound({first->first.first, kLastTicket}),
                      [](const auto& entry) REQUIRES_ENGINE {
                        return entry.second->overtaken_ || entry.second->matched_->started();
                      });
}

void MatchTable::Rewind(Entry& entry, Receives::iterator first, Receives::iterator last) {
  Slot& slot = entry.second;
  for (auto next = first; next != last; ++next) {
    ReceiveOperation& receive = *next->second;
    receive.matched_->Unpull();
    slot.arrived.emplace(next->first, std::move(receive.matched_));
    receive.Unprepare();
    slot.waiting.emplace(Position{&receive.peer(), receive.ticket_}, &receive);
  }
  slot.receiving.erase(first, last);
  ScheduleRematch(entry);
}

void MatchTable::RewindAfter(Entry& entry, const Position& position) {
  const auto later = entry.second.receiving.upper_bound(position);
  const auto last = entry.second.receiving.upper_bound({position.first, kLastTicket});
  Rewind(entry, later != last && CanRewind(entry.second, later) ? later : last, last);
}

void MatchTable::Cancel(ReceiveOperation& receive, const absl::Status& status,
                        const absl::Status& for_peer) {
  const auto entry = slots_.find(receive.key());
  Slot& slot = entry->second;
  if (receive.matched_ != nullptr) {
    const auto receiving = slot.receiving.find({receive.matched_from_, receive.matched_->ticket});
    if (CanRewind(slot, receiving)) {
      Rewind(*entry, receiving, slot.receiving.upper_bound({receive.matched_from_, kLastTicket}));
    } else if (receive.matched_->waits_for_relay() && !receive.overtaken_ &&
               !HasAfter(slot.receiving, receive.matched_from_, receive.matched_->ticket)) {
      return Withdraw(receive, status);
    } else if (receive.allocating_ != nullptr ||
               (receive.matched_->eager() && !receive.matched_->started())) {
      // Its send was OK, or it has only lacked memory, so keep it.
      Rewind(*entry, receiving, std::next(receiving));
    } else {
      receive.matched_->Reject(for_peer);
      EndReceiving(slot, receiving, status);
      return OnSlotChanged(entry);
    }
  }
  slot.waiting.erase({&receive.peer(), receive.ticket_});
  receive.Complete(status);
  OnSlotChanged(entry);
}

void MatchTable::Withdraw(ReceiveOperation& receive, const absl::Status& status) {
  if (receive.settled_) return receive.Interrupt(status, status);
  if (receive.matched_ == nullptr) return Cancel(receive, status, status);
  const auto entry = slots_.find(receive.key());
  Slot& slot = entry->second;
  const Position position{receive.matched_from_, receive.matched_->ticket};
  slot.receiving.erase(position);
  RewindAfter(*entry, position);
  IncomingMessage& arrival =
      *slot.arrived.emplace(position, std::move(receive.matched_)).first->second;
  arrival.Rewind(receive.Settle(status));
  OnSlotChanged(entry);
}

void MatchTable::PutBack(ReceiveOperation& receive, Peer& source, ByteBuffer bytes) {
  const std::string& name = receive.key().name;
  StreamEnd* end = FindEnd(source, name);
  const Position position{&source, receive.message_ticket_};
  if (receive.envelope_.kind == Envelope::Kind::kEndOfStream) {
    if (end != nullptr && end->told_anyone) {
      end->told_anyone = false;
    } else {
      earlier_ends_.emplace(name, position);
    }
    return ScheduleRematchOfName(name);
  }
  auto arrival = std::make_unique<IncomingMessage>(engine_, std::move(receive.envelope_),
                                                   std::move(bytes), *source.inbox);
  arrival->ticket = position.second;
  arrival->lost = receive.status();
  arrival->arrived_at = Now();
  const auto entry = FindOrAdd(receive.key());
  entry->second.arrived.emplace(position, std::move(arrival));
  if (end != nullptr) ++end->unreceived;
  RewindAfter(*entry, position);
  OnSlotChanged(entry);
}

void MatchTable::OnWithdrawn(Peer& source, IncomingMessage& arrival, const absl::Status& status) {
  const auto entry = slots_.find(arrival.envelope.key);
  Slot& slot = entry->second;
  const Position position{&source, arrival.ticket};
  // If the sender did not choose to drop it and something follows it, a receive must see the gap.
  const bool leaves_gap =
      arrival.channel_closed() && (HasAfter(slot.arrived, &source, arrival.ticket) ||
                                   HasAfter(slot.receiving, &source, arrival.ticket) ||
                                   FindEnd(source, entry->first.name) != nullptr);
  if (const auto receiving = slot.receiving.find(position); receiving != slot.receiving.end()) {
    if (leaves_gap || !CanRewind(slot, receiving)) {
      EndReceiving(slot, receiving, status);
      return OnSlotChanged(entry);
    }
    Rewind(*entry, receiving, slot.receiving.upper_bound({&source, kLastTicket}));
  }
  if (leaves_gap) {
    arrival.lost = WithContext("the message was lost", status);
  } else {
    slot.arrived.erase(position);
    OnMessageRemoved(source, entry->first.name);
  }
  OnSlotChanged(entry);
}

void MatchTable::Drop(std::optional<int64_t> step, const absl::Status& for_peer) {
  for (auto next = slots_.begin(); next != slots_.end();) {
    const auto entry = next++;
    if (step.value_or(entry->first.step) != entry->first.step) continue;
    for (const auto& [position, arrival] : std::exchange(entry->second.arrived, {})) {
      arrival->Reject(for_peer);
      OnMessageRemoved(*position.first, entry->first.name);
    }
    OnSlotChanged(entry);
  }
}

// Waits for the next poll: many receives are often cancelled together, and matching after each
// would pull every remaining message again.
void MatchTable::ScheduleRematch(Entry& entry) {
  if (std::exchange(entry.second.needs_rematch, true)) return;
  rematch_keys_.push_back(entry.first);
  rematch_timer_.Set(Instant());
}

void MatchTable::Rematch() {
  while (!rematch_keys_.empty()) {
    const auto entry = slots_.find(rematch_keys_.back());
    rematch_keys_.pop_back();
    if (entry == slots_.end()) continue;
    Slot& slot = entry->second;
    slot.needs_rematch = false;
    std::map<uint64_t, ReceiveOperation*> in_order;
    for (const auto& [position, receive] : std::exchange(slot.waiting, {}))
      in_order[position.second] = receive;
    for (const auto& [ticket, receive] : in_order) ServeOrWait(slot, *receive);
    OnSlotChanged(entry);
  }
  rematch_timer_.Cancel();
  ForgetOldEnds();
}

// Ends of streams.

MatchTable::StreamEnd* MatchTable::FindEnd(Peer& source, const std::string& name) {
  const auto ends = ends_.empty() ? ends_.end() : ends_.find(name);
  if (ends == ends_.end()) return nullptr;
  const auto found = ends->second.find(&source);
  return found == ends->second.end() ? nullptr : &found->second;
}

void MatchTable::OnEnd(Peer& source, const std::string& name) {
  const auto [end, is_new] = ends_[name].try_emplace(&source);
  if (!is_new) return;
  for (const Entry* entry : SlotsNamed(name)) {
    const Slot& slot = entry->second;
    end->second.unreceived += CountOf(slot.arrived, &source) + CountOf(slot.receiving, &source);
  }
  if (end->second.unreceived == 0) return OnDrained(source, name, end->second);
  ScheduleRematchOfName(name);
}

void MatchTable::OnDrained(Peer& source, const std::string& name, StreamEnd& end) {
  end.ticket = ++last_ticket_;
  drained_ends_.emplace_back(name, Position{&source, end.ticket});
  if (drained_ends_.size() > kEndedNamesKept) rematch_timer_.Set(Instant());
  ScheduleRematchOfName(name);
}

// Runs only after a rematch, so that the receives that wait have had their ends.
void MatchTable::ForgetOldEnds() {
  for (; drained_ends_.size() > kEndedNamesKept; drained_ends_.pop_front()) {
    const auto& [name, position] = drained_ends_.front();
    const auto ends = ends_.find(name);
    if (ends == ends_.end()) continue;
    std::erase_if(ends->second, [ticket = position.second](const auto& entry) {
      return entry.second.ticket == ticket && entry.second.unreceived == 0;
    });
    if (ends->second.empty()) ends_.erase(ends);
  }
}

void MatchTable::NoteEndTaken(ReceiveOperation& receive, const Position& position) {
  receive.source_ = position.first->weak_from_this();
  receive.message_ticket_ = position.second;
  receive.envelope_.kind = Envelope::Kind::kEndOfStream;
}

bool MatchTable::ServeEnd(ReceiveOperation& receive) {
  Peer* ended = nullptr;
  if (&receive.peer() != &anyone_) {
    if (StreamEnd* end = FindEnd(receive.peer(), receive.key().name)) {
      end->told_by_name = true;
      ended = &receive.peer();
    }
  } else if (const auto ends = ends_.find(receive.key().name); ends != ends_.end()) {
    for (auto& [source, end] : ends->second) {
      if (end.unreceived > 0 || !receive.TakesFrom(*source) || std::exchange(end.told_anyone, true))
        continue;
      ended = source;
      NoteEndTaken(receive, {source, last_ticket_});
      break;
    }
  }
  if (ended != nullptr) receive.Complete(EndOfStreamError(ended->text));
  return ended != nullptr;
}

void MatchTable::OnMessageRemoved(Peer& source, const std::string& name) {
  StreamEnd* end = FindEnd(source, name);
  if (end != nullptr && end->unreceived > 0 && --end->unreceived == 0)
    OnDrained(source, name, *end);
}

void MatchTable::ScheduleRematchOfName(const std::string& name) {
  for (Entry* entry : SlotsNamed(name)) {
    if (!entry->second.waiting.empty()) ScheduleRematch(*entry);
  }
}

void MatchTable::ReopenStreams(Peer& source) {
  for (auto& [name, ends] : ends_) {
    const auto end = ends.extract(&source);
    if (!end || end.mapped().unreceived == 0 || end.mapped().told_by_name) continue;
    earlier_ends_.emplace(name, Position{&source, last_ticket_});
  }
  absl::erase_if(ends_, [](const auto& entry) { return entry.second.empty(); });
  while (earlier_ends_.size() > kEndedNamesKept) {
    earlier_ends_.erase(std::ranges::min_element(
        earlier_ends_, {}, [](const auto& entry) { return entry.second.second; }));
  }
}

absl::flat_hash_set<const Peer*> MatchTable::Sources() const {
  absl::flat_hash_set<const Peer*> sources;
  for (const auto& [key, slot] : slots_) {
    for (const auto& [position, arrival] : slot.arrived) sources.insert(position.first);
    for (const auto& [position, receive] : slot.receiving) sources.insert(position.first);
  }
  return sources;
}

void MatchTable::Forget(const absl::flat_hash_set<const Peer*>& sources) {
  for (auto& [name, ends] : ends_)
    std::erase_if(ends, [&](const auto& entry) { return sources.contains(entry.first); });
  absl::erase_if(ends_, [](const auto& entry) { return entry.second.empty(); });
  std::erase_if(earlier_ends_, [&](const auto& end) { return sources.contains(end.second.first); });
  std::erase_if(blocked_, [&](const Peer* peer) { return sources.contains(peer); });
}

bool MatchTable::ServeEarlierEnd(ReceiveOperation& receive, uint64_t next_ticket) {
  if (earlier_ends_.empty()) return false;
  const auto [first, last] = earlier_ends_.equal_range(receive.key().name);
  const auto due = std::find_if(first, last, [&](const auto& end) REQUIRES_ENGINE {
    const Position& position = end.second;
    const auto has_older = [&](const Entry& entry) {
      const Arrivals& arrived = entry.second.arrived;
      return entry.first.name == end.first &&
             arrived.lower_bound({position.first, 0}) != arrived.upper_bound(position);
    };
    return receive.TakesFrom(*position.first) && next_ticket > position.second &&
           std::none_of(slots_.begin(), slots_.end(), has_older);
  });
  if (due == last) return false;
  NoteEndTaken(receive, due->second);
  receive.Complete(EndOfStreamError(earlier_ends_.extract(due).mapped().first->text));
  return true;
}

// Credit for posted receives.

void MatchTable::OnSenderBlocked(Peer& source) {
  blocked_.insert(&source);
  for (const auto& entry : slots_) UpdateWanted(source, entry);
}

void MatchTable::UpdateWanted(Peer& source, const Entry& entry) {
  const Receives& waiting = entry.second.waiting;
  const auto takes = [&](const ReceiveOperation& receive)
                         REQUIRES_ENGINE { return receive.TakesFrom(source); };
  source.inbound->SetWanted(entry.first, HasAfter(waiting, &source, 0) ||
                                             FirstOf(waiting, &anyone_, takes) != waiting.end());
}

void MatchTable::OnSlotChanged(Slots::iterator entry) {
  if (!blocked_.empty())
    std::erase_if(blocked_, [](const Peer* peer)
                                REQUIRES_ENGINE { return !peer->inbound->sender_blocked(); });
  for (Peer* source : blocked_) UpdateWanted(*source, *entry);
  const Slot& slot = entry->second;
  if (!slot.arrived.empty() || !slot.waiting.empty() || !slot.receiving.empty()) return;
  if (!slots_by_name_.empty()) slots_by_name_.erase({entry->first.name, &*entry});
  slots_.erase(entry);
}

}  // namespace tensorferry
