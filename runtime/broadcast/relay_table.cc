#include "runtime/broadcast/relay_table.h"

#include "runtime/broadcast/broadcast.h"
#include "runtime/broadcast/relay.h"

namespace tensorferry {

void RelayTable::Add(Broadcasting& broadcast) { broadcasts_[broadcast.relay_id()] = &broadcast; }
void RelayTable::Remove(const Broadcasting& broadcast) { broadcasts_.erase(broadcast.relay_id()); }

// It replaces the relay of an earlier receive that gave the message back.
void RelayTable::Add(const std::shared_ptr<Relay>& relay) { relays_[relay->relay_id()] = relay; }

void RelayTable::Remove(const Relay& relay) {
  const auto found = relays_.find(relay.relay_id());
  if (found != relays_.end() && found->second.get() == &relay) relays_.erase(found);
  const Instant too_old = Now() - std::chrono::minutes(1);
  absl::erase_if(last_pieces_, [&](const auto& entry) { return entry.second < too_old; });
}

Broadcasting* RelayTable::BroadcastOf(uint64_t relay_id) const {
  const auto after = broadcasts_.upper_bound(relay_id);
  return after == broadcasts_.begin() ? nullptr : std::prev(after)->second;
}

bool RelayTable::Serve(ServedCall& call) {
  const v1::PeerRequest& request = call.request();
  if (request.has_find_relay()) {
    Broadcasting* broadcast = BroadcastOf(request.find_relay().relay_id());
    broadcast != nullptr ? broadcast->OnFind(call) : call.Fail(NotRelaying());
    return true;
  }
  if (!request.has_read_relay()) return false;
  const uint64_t id = request.read_relay().relay_id();
  if (const auto own = broadcasts_.find(id); own != broadcasts_.end()) {
    own->second->OnRead(call);
  } else if (const auto relay = relays_.find(id); relay != relays_.end()) {
    relay->second->OnRead(call);
  } else {
    call.Fail(NotRelaying());
  }
  return true;
}

void RelayTable::OnCallerLost(uint64_t member_id, bool /*departed*/) {
  for (const auto& [id, relay] : relays_) relay->OnReaderLost(member_id);
}

void RelayTable::OnClosed(const absl::Status& /*status*/) {
  for (const auto& [id, relay] : std::exchange(relays_, {})) relay->Close();
}

}  // namespace tensorferry
