#include "runtime/rendezvous/rendezvous_manager.h"

#include <algorithm>
#include <vector>

#include "base/status.h"

namespace tensorferry {
namespace {

constexpr size_t kEndingsRemembered = 10'000;
// For each peer. Every such channel may hold a whole receive budget of messages.
constexpr size_t kMaxEarlyChannels = 256;

}  // namespace

Rendezvous& RendezvousManager::Open(uint64_t handle, const std::string& session,
                                    const DeviceManager& devices) {
  Rendezvous& opened =
      open_.try_emplace(handle, engine_, links_, session, handle, devices).first->second;
  if (draining_) opened.BeginDraining();
  return opened;
}

void RendezvousManager::BeginDraining() {
  draining_ = true;
  for (auto& [handle, rendezvous] : open_) rendezvous.BeginDraining();
}

void RendezvousManager::UpdateMembers(uint64_t handle, uint64_t version,
                                      const std::vector<Membership::Event>& events) {
  open_.at(handle).UpdateMembers(version, events);
  RouteEarlyChannels(handle);
}

void RendezvousManager::Close(uint64_t handle, const Ending& ending) {
  if (!endings_.emplace(handle, ending).second) return;
  ended_in_order_.push_back(handle);
  if (ended_in_order_.size() > kEndingsRemembered) {
    endings_.erase(ended_in_order_.front());
    ended_in_order_.pop_front();
  }
  if (auto closing = open_.extract(handle)) closing.mapped().Abort(ending.status, ending.for_peers);
  RouteEarlyChannels(handle);
}

const Ending* RendezvousManager::EndingOf(uint64_t handle) const {
  const auto found = endings_.find(handle);
  return found == endings_.end() ? nullptr : &found->second;
}

size_t RendezvousManager::CountUnfinished() const {
  size_t count = 0;
  for (const auto& [handle, rendezvous] : open_) count += rendezvous.CountUnfinished();
  return count;
}

void RendezvousManager::OnChannelOpened(std::shared_ptr<ReceiveChannel> channel) {
  std::erase_if(early_, [](const auto& entry) REQUIRES_ENGINE { return entry.second->closed(); });
  const size_t waiting =
      std::count_if(early_.begin(), early_.end(), [&](const auto& entry) REQUIRES_ENGINE {
        return entry.second->peer_incarnation() == channel->peer_incarnation();
      });
  if (waiting < kMaxEarlyChannels) return RouteChannel(channel);
  const absl::Status status =
      Error(absl::StatusCode::kResourceExhausted, "the receiver has yet to hear of ", waiting,
            " sessions in which this worker has sent to it");
  channel->Refuse(status, status);
}

void RendezvousManager::RouteChannel(const std::shared_ptr<ReceiveChannel>& channel) {
  const uint64_t handle = channel->route().destination_member;
  if (const Ending* ending = EndingOf(handle))
    return channel->Refuse(ending->status, ending->for_peers);
  const auto found = open_.find(handle);
  if (found != open_.end() && found->second.Admit(channel)) return;
  early_.emplace(handle, channel);
  if (found != open_.end() && on_channel_waiting_) on_channel_waiting_(handle);
}

void RendezvousManager::RouteEarlyChannels(uint64_t handle) {
  const auto [first, last] = early_.equal_range(handle);
  const std::vector<decltype(early_)::value_type> waiting(first, last);
  early_.erase(first, last);
  for (const auto& entry : waiting) {
    if (!entry.second->closed()) RouteChannel(entry.second);
  }
}

void RendezvousManager::OnLinkUp(Link& link) {
  for (auto& [handle, rendezvous] : open_) rendezvous.OnLinkUp(link);
}

void RendezvousManager::OnLinkFailed(Link& link, const absl::Status& status) {
  for (auto& [handle, rendezvous] : open_) rendezvous.OnLinkFailed(link, status);
}

bool RendezvousManager::IsWaitingFor(const Link& link) const {
  return std::any_of(open_.begin(), open_.end(), [&](const auto& entry) REQUIRES_ENGINE {
    return entry.second.IsWaitingFor(link);
  });
}

}  // namespace tensorferry
