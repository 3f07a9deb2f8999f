#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"

#include "runtime/calls/call_table.h"

namespace tensorferry {

class Broadcasting;
class Relay;

// Routes peers' requests to the broadcasts that this worker sends or relays in one session. Its
// Rendezvous owns it and uses it under the engine lock.
class RelayTable : public CallService {
 public:
  void Add(Broadcasting& broadcast) REQUIRES_ENGINE;
  void Remove(const Broadcasting& broadcast) REQUIRES_ENGINE;
  void Add(const std::shared_ptr<Relay>& relay) REQUIRES_ENGINE;
  void Remove(const Relay& relay) REQUIRES_ENGINE;

  void NotePieceFrom(const std::string& member) REQUIRES_ENGINE { last_pieces_[member] = Now(); }
  Instant LastPieceFrom(const std::string& member) REQUIRES_ENGINE { return last_pieces_[member]; }

  bool Serve(ServedCall& call) override REQUIRES_ENGINE;
  void OnCallerLost(uint64_t member_id, bool departed) override REQUIRES_ENGINE;
  void OnClosed(const absl::Status& status) override REQUIRES_ENGINE;

 private:
  // The one whose ids may include that one.
  Broadcasting* BroadcastOf(uint64_t relay_id) const;

  std::map<uint64_t, Broadcasting*> broadcasts_;
  std::map<uint64_t, std::shared_ptr<Relay>> relays_;
  absl::flat_hash_map<std::string, Instant> last_pieces_;
};

}  // namespace tensorferry
