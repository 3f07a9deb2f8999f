#include "control/sessions/session_record.h"

#include <algorithm>

#include "base/device_name.h"
#include "control/security/trust.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxDepartures = 1024;

}  // namespace

const SessionRecord::Seat* SessionRecord::SeatOf(uint64_t incarnation) const {
  const auto found = by_incarnation_.find(incarnation);
  return found == by_incarnation_.end() ? nullptr : &seats_.at(found->second);
}

const SessionRecord::Seat* SessionRecord::SeatNamed(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &seats_.at(found->second);
}

size_t SessionRecord::CountMembers(const std::string& job) const {
  if (job.empty()) return seats_.size();
  const auto found = job_sizes_.find(job);
  return found == job_sizes_.end() ? 0 : found->second;
}

void SessionRecord::Apply(const SessionChange& change) {
  version_ = change.version;
  if (change.departure) Remove(*change.departure);
  for (const v1::StoredMember& member : change.members) Put(member);
}

void SessionRecord::AddNodes(const SessionChange& change) {
  for (const v1::PlacedNode& node : change.nodes) graph_->Add(node);
}

void SessionRecord::Put(const v1::StoredMember& member) {
  const auto [found, is_new] = seats_.try_emplace(member.member().id());
  Seat& seat = found->second;
  if (member.holds() && !seat.stored.holds()) ++holders_;
  seat.stored = member;
  if (member.holds()) followers_.insert(seat.id());
  if (!is_new) return;
  seat.job = WorkerName::Parse(seat.name()).value_or(WorkerName()).job;
  ++job_sizes_[seat.job];
  by_incarnation_[seat.incarnation()] = by_name_[seat.name()] = seat.id();
  by_joined_version_.emplace(member.member().joined_version(), seat.id());
}

void SessionRecord::Remove(const SessionChange::Departure& departure) {
  const Seat seat = std::move(seats_.extract(departure.member_id).mapped());
  if (seat.stored.holds()) --holders_;
  if (--job_sizes_[seat.job] == 0) job_sizes_.erase(seat.job);
  followers_.erase(seat.id());
  steps.Forget(seat.id());
  by_incarnation_.erase(seat.incarnation());
  by_name_.erase(seat.name());
  by_joined_version_.erase({seat.stored.member().joined_version(), seat.id()});

  v1::Departure& told = departures_.emplace_back();
  told.set_name(seat.name());
  told.set_version(version_);
  told.set_died(departure.died);
  told.set_reason(departure.reason);
  if (departures_.size() <= kMaxDepartures) return;
  history_from_ = std::max(history_from_, departures_.front().version());
  departures_.pop_front();
}

void SessionRecord::ForgetHistory() { history_from_ = version_; }

bool SessionRecord::Acknowledge(const v1::Standing& standing) {
  Seat& seat = seats_.at(standing.member_id());
  if (standing.follows()) followers_.insert(seat.id());
  // What an earlier master told it may not have been stored.
  if (!seat.told) return followers_.contains(seat.id());
  if (!standing.inherited()) seat.known_version = std::min(standing.version(), version_);
  return false;
}

v1::SessionUpdate SessionRecord::ComposeFor(uint64_t member_id) {
  Seat& own = seats_.at(member_id);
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
  own.told = true;
  const uint64_t since = own.known_version >= history_from_ ? own.known_version : 0;
  update.set_extent(since == 0 ? v1::SessionUpdate::WHOLE : v1::SessionUpdate::CHANGES);

  // Whoever left before it came is simply not here yet.
  const uint64_t known = std::max(own.known_version, own.stored.member().joined_version());
  const auto first = std::partition_point(departures_.begin(), departures_.end(),
                                          [&](const auto& old) { return old.version() <= known; });
  update.mutable_departures()->Add(first, departures_.end());
  for (auto next = by_joined_version_.lower_bound({since + 1, 0}); next != by_joined_version_.end();
       ++next) {
    const v1::StoredMember& other = seats_.at(next->second).stored;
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
  for (const auto& [member_id, seat] : seats_) session.add_members(seat.name());
  return session;
}

}  // namespace tensorferry
