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

// Has a rendezvous for each worker session, and leads what the links bring to the right one.
// A channel that comes before its session waits; one that comes after is refused.
// Used under the engine's lock.
class RendezvousManager : public LinkObserver {
 public:
  RendezvousManager(ProgressEngine& engine, LinkManager& links) : engine_(engine), links_(links) {}
  // Called with the handle of an open session for which a channel waits.
  void set_on_channel_waiting(std::function<void(uint64_t)> callback) {
    on_channel_waiting_ = std::move(callback);
  }

  // `devices` must stay until Close.
  Rendezvous& Open(uint64_t handle, const std::string& session, const DeviceManager& devices);
  void UpdateMembers(uint64_t handle, uint64_t version,
                     const std::vector<Membership::Event>& events);
  // The handle need not be open yet. The first ending stays.
  void Close(uint64_t handle, const Ending& ending);
  // Null unless the handle was closed, not too long ago.
  const Ending* EndingOf(uint64_t handle) const;
  void BeginDraining();
  bool draining() const { return draining_; }
  size_t CountUnfinished() const;

  void OnLinkUp(Link& link) override;
  void OnLinkFailed(Link& link, const absl::Status& status) override;
  void OnChannelOpened(std::shared_ptr<ReceiveChannel> channel) override;
  bool IsWaitingFor(const Link& link) const override;

 private:
  void RouteChannel(const std::shared_ptr<ReceiveChannel>& channel);
  void RouteEarlyChannels(uint64_t handle);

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
