#include "control/sessions/session_record.h"

#include <algorithm>

#include "base/limits.h"
#include "control/security/trust.h"

namespace tensorferry {

const SessionRecord::Member* SessionRecord::FindByIncarnation(uint64_t incarnation) const {
  const auto found = by_incarnation_.find(incarnation);
  return found == by_incarnation_.end() ? nullptr : &members_.at(found->second);
}

const SessionRecord::Member* SessionRecord::FindByName(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &members_.at(found->second);
}

size_t SessionRecord::CountMembers(const std::string& job) const {
  if (job.empty()) return members_.size();
  const auto found = job_sizes_.find(job);
  return found == job_sizes_.end() ? 0 : found->second;
}

bool SessionRecord::WasDeath(uint64_t version) const {
  const auto found = std::ranges::lower_bound(departures_, version, {}, &v1::Departure::version);
  return found != departures_.end() && found->version() == version && found->died();
}

void SessionRecord::Apply(const SessionChange& change) {
  version_ = change.version;
  if (change.departure) Remove(*change.departure);
  for (const v1::StoredMember& member : change.members) Put(member);
}

void SessionRecord::AddNodes(const SessionChange& change) {
  for (const v1::PlacedNode& node : change.nodes) graph_->Add(node);
}

void SessionRecord::Put(const v1::StoredMember& stored) {
  const auto [found, is_new] = members_.try_emplace(stored.member().id());
  Member& member = found->second;
  if (stored.holds() && !member.stored.holds()) ++holders_;
  member.stored = stored;
  if (stored.holds()) followers_.insert(member.id());
  if (!is_new) return;
  member.parsed_name = WorkerName::Parse(member.name()).value_or(WorkerName());
  ++job_sizes_[member.parsed_name.job];
  by_incarnation_[member.incarnation()] = by_name_[member.name()] = member.id();
  by_joined_version_.emplace(stored.member().joined_version(), member.id());
}

void SessionRecord::Remove(const SessionChange::Departure& departure) {
  const Member member = std::move(members_.extract(departure.member_id).mapped());
  if (member.stored.holds()) --holders_;
  if (--job_sizes_[member.parsed_name.job] == 0) job_sizes_.erase(member.parsed_name.job);
  followers_.erase(member.id());
  steps.Forget(member.id());
  by_incarnation_.erase(member.incarnation());
  by_name_.erase(member.name());
  by_joined_version_.erase({member.joined_version(), member.id()});

  v1::Departure& entry = departures_.emplace_back();
  entry.set_name(member.name());
  entry.set_version(version_);
  entry.set_died(departure.died);
  entry.set_reason(departure.reason);
  if (departures_.size() <= kDepartedPeersKept) return;
  history_from_ = std::max(history_from_, departures_.front().version());
  departures_.pop_front();
}

bool SessionRecord::Acknowledge(const v1::Standing& standing) {
  Member& member = members_.at(standing.member_id());
  if (standing.follows()) followers_.insert(member.id());
  // An earlier master may have sent it changes that were never stored.
  if (!member.sent_whole) return followers_.contains(member.id());
  if (!standing.inherited()) member.known_version = std::min(standing.version(), version_);
  return false;
}

v1::SessionUpdate SessionRecord::ComposeFor(uint64_t member_id) {
  Member& own = members_.at(member_id);
  v1::SessionUpdate update;
  update.set_name(name());
  update.set_id(id());
  update.set_isolated(config().isolated());
  update.set_version(version_);
  if (!followers_.contains(member_id)) {
    update.set_extent(v1::SessionUpdate::OWN_PART);
    *update.add_members() = own.stored.member();
    return update;
  }
  own.sent_whole = true;
  const uint64_t since = own.known_version >= history_from_ ? own.known_version : 0;
  update.set_extent(since == 0 ? v1::SessionUpdate::WHOLE : v1::SessionUpdate::CHANGES);

  // A member is not told of departures from before it joined.
  const uint64_t known = std::max(own.known_version, own.joined_version());
  const auto first = std::partition_point(departures_.begin(), departures_.end(),
                                          [&](const auto& old) { return old.version() <= known; });
  update.mutable_departures()->Add(first, departures_.end());
  for (auto next = by_joined_version_.lower_bound({since + 1, 0}); next != by_joined_version_.end();
       ++next) {
    const v1::StoredMember& other = members_.at(next->second).stored;
    (*update.add_members() = other.member())
        .set_link_secret(LinkSecret(other.key(), own.incarnation()));
  }
  return update;
}

v1::Session SessionRecord::Describe() const {
  v1::Session session;
  session.set_name(name());
  session.set_id(id());
  session.set_version(version_);
  session.set_nodes(graph_->size());
  session.set_lease_ms(config().lease_ms());
  for (const auto& [member_id, member] : members_) session.add_members(member.name());
  return session;
}

}  // namespace tensorferry
