#include "control/directory/audience.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// When it is unclear who the readers are, others get this long to take a departed one's place.
constexpr Nanos kTimeToStandIn = std::chrono::seconds(3);

}  // namespace

absl::Status Prospects::Check(uint64_t wanted, const SessionRecord::Member& waiter,
                              Instant now) const {
  const size_t reachable = fetched + expected;
  if (reachable >= wanted) return absl::OkStatus();
  // As everywhere, a member is not told of departures from before it joined.
  const auto first =
      std::ranges::upper_bound(lost, waiter.joined_version(), {}, &DepartedMember::left_version);
  // If the lost would not have been enough, the caller expects readers that have yet to join.
  if (reachable + static_cast<size_t>(lost.end() - first) < wanted) return absl::OkStatus();
  const bool in_doubt = is_guess || reachable + possible >= wanted;
  // The count has been out of reach since the departure that left it one short.
  const DepartedMember* decisive = *(lost.end() - static_cast<ptrdiff_t>(wanted - reachable));
  if (in_doubt && now < decisive->left_at + kTimeToStandIn) return absl::OkStatus();

  std::vector<std::string> others;
  for (auto each = lost.end() - 1; each != first;) others.push_back((*--each)->name);
  return Error(absl::StatusCode::kUnavailable, fetched, " of ", wanted,
               " readers have fetched it, and too few remain: ", lost.back()->name, " ",
               lost.back()->how, others.empty() ? "" : "; also gone: ", ListNames(others));
}

Audience::User& Audience::Of(const SessionRecord::Member& member) {
  User& user = users_[member.name()];
  if (std::exchange(user.member_id, member.id()) != member.id()) {
    user.job = member.parsed_name.job;
    user.last_fetched = 0;
  }
  return user;
}

const Audience::User& Audience::Find(const std::string& member) const {
  static const auto* const stranger = new User;
  const auto found = users_.find(member);
  return found == users_.end() ? *stranger : found->second;
}

void Audience::NoteFetched(const SessionRecord::Member& member, uint64_t serial) {
  User& user = Of(member);
  user.asked = true;
  user.follows |= user.last_fetched != 0 && user.last_fetched != serial;
  user.last_fetched = std::max(user.last_fetched, serial);
}

void Audience::NoteSatisfied(uint64_t serial, uint64_t session_version) {
  if (serial <= satisfied_serial_) return;
  satisfied_serial_ = serial;
  satisfied_at_ = session_version;
}

bool Audience::WasDoneWithout(const DepartedMember& member, const Readership& instance) const {
  return instance.serial > satisfied_serial_ && member.left_version <= satisfied_at_ &&
         Find(member.name).last_fetched < satisfied_serial_;
}

Prospects Audience::ProspectsOf(const Readership& instance, const SessionRecord& session,
                                const std::deque<DepartedMember>& departed) const {
  std::set<std::string_view> reading_jobs;
  std::set<std::string_view> following_jobs;
  std::set<std::string_view> publishing_jobs;
  for (const auto& [name, user] : users_) {
    if (user.asked) reading_jobs.insert(user.job);
    if (user.follows) following_jobs.insert(user.job);
    if (user.published) publishing_jobs.insert(user.job);
  }
  const auto is_reader = [&](const std::string& name, const std::string& job) {
    const User& user = Find(name);
    return user.asked || (!user.published && reading_jobs.contains(job));
  };
  const auto is_missed = [&](const DepartedMember& member) {
    // It came for other names.
    if (member.used_directory && !Find(member.name).asked) return false;
    const bool saw_it_published = member.left_version > instance.begun_at;
    if (reading_jobs.empty()) {
      return saw_it_published && member.joined_version <= instance.begun_at &&
             !publishing_jobs.contains(member.job);
    }
    // Readers that come for one version each are done when they leave.
    return is_reader(member.name, member.job) &&
           (saw_it_published || session.WasDeath(member.left_version) ||
            following_jobs.contains(member.job));
  };

  Prospects prospects;
  prospects.fetched = instance.readers->size();
  prospects.is_guess = reading_jobs.empty();
  for (const auto& [id, member] : session.members()) {
    if (instance.readers->contains(member.name())) continue;
    if (is_reader(member.name(), member.parsed_name.job)) {
      ++prospects.expected;
    } else if (!Find(member.name()).published) {
      ++(prospects.is_guess ? prospects.expected : prospects.possible);
    }
  }
  for (const DepartedMember& member : departed) {
    if (is_missed(member) && !instance.readers->contains(member.name) &&
        session.FindByName(member.name) == nullptr && !WasDoneWithout(member, instance))
      prospects.lost.push_back(&member);
  }
  return prospects;
}

}  // namespace tensorferry
