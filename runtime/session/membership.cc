#include "runtime/session/membership.h"

#include <climits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"

#include "base/limits.h"
#include "base/text.h"

namespace tensorferry {

std::vector<Membership::Event> Membership::Apply(const v1::SessionUpdate& update) {
  std::vector<Event> events;
  if (update.extent() == v1::SessionUpdate::OWN_PART) return events;
  for (const v1::Departure& departure : update.departures()) {
    const absl::StatusOr<WorkerName> name = WorkerName::Parse(departure.name());
    if (!name.ok() || departure.version() <= version_) continue;
    departure.died() ? ids_.erase(*name) : ids_[*name] = kLeft;
    std::erase(left_, *name);
    if (!departure.died()) left_.push_back(*name);
    events.push_back({departure.died() ? Event::kDied : Event::kLeft, *name, departure.reason()});
  }
  absl::flat_hash_set<uint64_t> listed;
  for (const v1::Member& member : update.members()) {
    const absl::StatusOr<WorkerName> name = WorkerName::Parse(member.name());
    if (!name.ok()) continue;
    listed.insert(member.id());
    const uint64_t before = std::exchange(ids_[*name], member.id());
    if (before == member.id()) continue;
    if (before != kLeft) events.push_back({Event::kReplaced, *name, "it has joined anew"});
    events.push_back({Event::kJoined, *name, "", &member});
  }
  if (update.extent() == v1::SessionUpdate::WHOLE) {
    std::erase_if(ids_, [&](const auto& entry) {
      if (entry.second == kLeft || listed.contains(entry.second)) return false;
      events.push_back({Event::kVanished, entry.first, "it is no longer in the session"});
      return true;
    });
  }
  for (; left_.size() > kDepartedPeersKept; left_.pop_front()) {
    const auto entry = ids_.find(left_.front());
    if (entry != ids_.end() && entry->second == kLeft) ids_.erase(entry);
  }
  version_ = update.version();
  return events;
}

std::vector<std::string> Membership::Names(std::string_view job) const {
  std::vector<std::string> names;
  for (const auto& [name, id] : ids_) {
    if (id != kLeft && (job.empty() || job == name.job)) names.push_back(name.ToString());
  }
  return names;
}

std::string Membership::NameOf(uint64_t member_id) const {
  for (const auto& [name, id] : ids_) {
    if (id == member_id && id != kLeft) return name.ToString();
  }
  return "";
}

std::string Membership::DescribeShortfall(const std::map<std::string, int>& wanted) const {
  constexpr size_t kMaxNamed = 16;
  std::vector<std::string> shortfalls;
  for (const auto& [job, least] : wanted) {
    const auto joined =
        std::distance(ids_.lower_bound({job, 0, 0}), ids_.upper_bound({job, INT_MAX, INT_MAX}));
    if (joined >= least) continue;
    std::vector<std::string> absent;
    for (WorkerName name{job}; name.task < least && absent.size() < kMaxNamed; ++name.task) {
      if (!ids_.contains(name)) absent.push_back(name.ToString());
    }
    shortfalls.push_back(absl::StrCat(joined, " of ", least, " workers of the job ", job,
                                      " have joined (not among them: ", ListNames(absent), ")"));
  }
  return absl::StrJoin(shortfalls, "; ");
}

}  // namespace tensorferry
