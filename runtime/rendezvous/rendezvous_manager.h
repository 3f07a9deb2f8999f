#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"

#include "dataplane/link/link_manager.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {

// Why a worker session is over.
struct Ending {
  absl::Status status;  // For this worker's callers.
  absl::Status for_peers;
};

// Owns a Rendezvous for each of a worker's sessions, and routes the links' channels and events to
// them. A channel that arrives before its session opens is held; one that arrives after it closed
// is refused. The worker owns the manager and uses it under the engine lock.
class RendezvousManager : public LinkObserver {
 public:
  RendezvousManager(ProgressEngine& engine, LinkManager& links) : engine_(engine), links_(links) {}
  // The callback gets the handle of an open session that needs a newer membership for a channel.
  void set_on_channel_waiting(std::function<void(uint64_t)> callback) {
    on_channel_waiting_ = std::move(callback);
  }

  // `devices` must stay alive until Close.
  Rendezvous& Open(uint64_t handle, const std::string& session, const DeviceManager& devices)
      REQUIRES_ENGINE;
  void UpdateMembers(uint64_t handle, uint64_t version,
                     const std::vector<Membership::Event>& events) REQUIRES_ENGINE;
  // The handle need not be open yet. Only the first ending counts.
  void Close(uint64_t handle, const Ending& ending) REQUIRES_ENGINE;
  // Null unless the handle is among the most recently closed.
  const Ending* EndingOf(uint64_t handle) const REQUIRES_ENGINE;
  void BeginDraining() REQUIRES_ENGINE;
  bool draining() const REQUIRES_ENGINE { return draining_; }
  size_t CountUnfinished() const REQUIRES_ENGINE;

  void OnLinkUp(Link& link) override REQUIRES_ENGINE;
  void OnLinkFailed(Link& link, const absl::Status& status) override REQUIRES_ENGINE;
  void OnChannelOpened(std::shared_ptr<ReceiveChannel> channel) override REQUIRES_ENGINE;
  bool IsWaitingFor(const Link& link) const override REQUIRES_ENGINE;

 private:
  void RouteChannel(const std::shared_ptr<ReceiveChannel>& channel) REQUIRES_ENGINE;
  void RouteEarlyChannels(uint64_t handle) REQUIRES_ENGINE;

  ProgressEngine& engine_;
  LinkManager& links_;
  std::function<void(uint64_t)> on_channel_waiting_;
  bool draining_ = false;
  std::map<uint64_t, Rendezvous> open_;
  std::multimap<uint64_t, std::shared_ptr<ReceiveChannel>> early_;
  absl::flat_hash_map<uint64_t, Ending> endings_;
  std::deque<uint64_t> ended_in_order_;
};

}  // namespace tensorferry
