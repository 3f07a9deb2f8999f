// What a MatchTable tells people about the messages that nobody has received.

#include <algorithm>

#include "absl/strings/match.h"

#include "runtime/rendezvous/match_table.h"
#include "runtime/rendezvous/send_operation.h"

namespace tensorferry {
namespace {

// Thousands of receives may time out together, under the engine lock. So each looks at only so
// many keys, and in a large table they share one list of them.
constexpr size_t kMaxKeysSearched = 1000;
constexpr Nanos kListLifetime = std::chrono::milliseconds(100);

// Whether they differ only in case, or in one place of at most two characters.
bool LookAlike(std::string_view a, std::string_view b) {
  if (absl::EqualsIgnoreCase(Absl(a), Absl(b))) return true;
  const size_t longer = std::max(a.size(), b.size());
  const auto prefix = static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  a.remove_prefix(prefix);
  b.remove_prefix(prefix);
  const auto suffix = static_cast<size_t>(
      std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin());
  const size_t differing = longer - prefix - suffix;
  return differing <= 2 && 2 * differing < longer;
}

}  // namespace

void MatchTable::ForEachUnreceived(UnreceivedVisitor visit) const {
  for (const auto& [key, slot] : slots_) {
    for (const auto& [position, arrival] : slot.arrived)
      visit(*position.first, arrival->envelope, arrival->arrived_at);
  }
}

std::string MatchTable::DescribeNearMiss(const ReceiveOperation& receive) {
  const Key& wanted = receive.key();
  // The fewer fields differ, the nearer. Among other steps, the closest is.
  std::pair<int, uint64_t> least = {3, 0};
  std::string nearest;
  const auto consider = [&](const Key& key) REQUIRES_ENGINE {
    const auto entry = LookAlike(key.name, wanted.name) ? slots_.find(key) : slots_.end();
    if (entry == slots_.end() || entry->second.arrived.empty()) return;
    const Slot& slot = entry->second;
    const bool is_own = slot.arrived.lower_bound({&receive.peer(), 0}) !=
                        slot.arrived.upper_bound({&receive.peer(), UINT64_MAX});
    const Peer& source = is_own ? receive.peer() : *slot.arrived.begin()->first.first;
    int differences = receive.TakesFrom(source) ? 0 : 1;
    if (key != wanted) differences += key.name != wanted.name ? 2 : 1;
    const auto [low, high] = std::minmax(key.step, wanted.step);
    const std::pair distance(differences, static_cast<uint64_t>(high) - low);
    if (distance >= least || (key == wanted && slot.needs_rematch)) return;
    least = distance;
    nearest = absl::StrCat(
        Quoted(key.name),
        key.step != 0 || wanted.step != 0 ? absl::StrCat(" (step ", key.step, ")") : "", " from ",
        source.text, " is waiting", distance.first == 0 ? " with another device" : "");
  };

  if (slots_.size() <= kMaxKeysSearched || Now() - unreceived_listed_at_ > kListLifetime) {
    unreceived_keys_.clear();
    for (const auto& [key, slot] : slots_) {
      if (!slot.arrived.empty() && unreceived_keys_.size() < kMaxKeysSearched)
        unreceived_keys_.push_back(key);
    }
    unreceived_listed_at_ = Now();
  }
  consider(wanted);
  for (const Key& key : unreceived_keys_) consider(key);
  return nearest;
}

}  // namespace tensorferry
