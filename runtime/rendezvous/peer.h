#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"

#include "base/device_name.h"
#include "base/limits.h"
#include "base/recent_map.h"
#include "base/recycling.h"
#include "dataplane/link/link.h"

namespace tensorferry {

class Operation;

// What one session knows of one worker name, across the workers that hold the name in turn. The
// session's Rendezvous owns it, and it is used under the engine lock.
struct Peer : std::enable_shared_from_this<Peer> {
  bool present() const { return member_id != 0; }
  // Fills in the event's end and transport, and gives it to the meters and the timeline.
  void Record(ProgressEngine& engine, Event& event, std::string_view what) REQUIRES_ENGINE;

  std::string session;  // For errors.
  std::string text;     // The name in full.
  WorkerName name;
  bool is_anyone = false;  // Stands for every source.

  uint64_t member_id = 0;  // 0 before it joins and after it departs.
  absl::Status departure;  // Why it is gone; OK if it is present or still to come.
  Instant absent_since = Now();
  bool forgotten = false;  // The session no longer has it.
  PeerAddress address;
  std::vector<DeviceId> devices;

  Transport transport = Transport::kAuto;  // Of its latest link.
  Timeline::ScopeMemo scope;
  std::shared_ptr<Link> link;
  std::shared_ptr<SendChannel> outbound;
  std::shared_ptr<ReceiveChannel> inbound;
  std::unique_ptr<Inbox> inbox;

  RecyclingList<Operation*> operations;                      // Unfinished ones, oldest first.
  RecentMap<std::monostate> ended_streams{kEndedNamesKept};  // By this worker, towards the peer.
};

inline void Peer::Record(ProgressEngine& engine, Event& event, std::string_view what) {
  // Reading the clock would add 2% to a small message, which ends in the poll that brought it.
  const bool is_quick = event.code == 0 && event.bytes < (32 << 10);
  event.end = is_quick ? std::max(engine.polled_at(), event.begin) : Now();
  event.transport = transport;
  Meters& meters = engine.meters();
  if (meters.counts_transfers && IsTransfer(event.activity)) meters.Count(event);
  if (engine.timeline().on()) engine.timeline().Add(event, what, session, text, &scope);
}

// A parsed `to` or `source`.
struct Endpoint {
  std::shared_ptr<Peer> peer;
  std::optional<DeviceId> device;
};

}  // namespace tensorferry
