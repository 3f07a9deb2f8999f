#include "runtime/pools/lease.h"

#include <algorithm>
#include <array>

#include "base/status.h"

namespace tensorferry {

absl::Status LeaseEnded(LeaseEnd how) {
  constexpr std::array kCauses = {"has been released", "has expired", "was revoked",
                                  "ended when its reader died or left"};
  return Error(absl::StatusCode::kAborted, "the lease ", kCauses.at(static_cast<size_t>(how)));
}

absl::Status LeaseReleasedByCaller() {
  return absl::AbortedError("this worker has released the lease");
}

Lease::Lease(ProgressEngine& engine, std::shared_ptr<const BlockIndex> index,
             GpuEvents earlier_work, const LeaseOptions& options)
    : index_(std::move(index)),
      earlier_work_(std::move(earlier_work)),
      ttl_(After(options.ttl, Instant()).time_since_epoch()),
      readers_(options.readers),
      timer_(engine, [this]() REQUIRES_ENGINE { OnTimer(); }) {}

void Lease::Begin(std::function<void(LeaseEnd)> on_end) {
  on_end_ = std::move(on_end);
  timer_.Set(expiry_ = Now() + ttl_);
}

absl::Status Lease::CheckUsableBy(uint64_t member_id) {
  if (!claimed_ && Now() >= expiry_) Expire();
  if (end_) return LeaseEnded(*end_);
  return finished_.contains(member_id) ? LeaseReleasedByCaller() : absl::OkStatus();
}

absl::Status Lease::CheckCovers(const BlockIndex& index) {
  if (sorted_.empty()) {
    sorted_ = index_->numbers();
    std::sort(sorted_.begin(), sorted_.end());
  }
  for (int64_t number : index.numbers()) {
    if (std::binary_search(sorted_.begin(), sorted_.end(), number)) continue;
    return Invalid("block ", number, " is not in the lease");
  }
  return absl::OkStatus();
}

void Lease::Use(ServedCall& call) {
  holders_.insert(call.caller_id());
  calls_.Add(call);
}

void Lease::Claim(uint64_t member_id) {
  holders_.insert(member_id);
  claimed_ = true;
  extended_ = false;
  timer_.Set(expiry_ = Now() + ttl_);
}

void Lease::OnDeparted(uint64_t member_id) {
  if (!holders_.contains(member_id) || finished_.contains(member_id)) return;
  // Other readers may have taken over the departed one's work.
  holders_.erase(member_id);
  const size_t unfinished = std::count_if(holders_.begin(), holders_.end(),
                                          [&](uint64_t id) { return !finished_.contains(id); });
  if (unfinished + finished_.size() >= readers_) return;
  reader_died_ = true;
  Release(member_id);
}

void Lease::Release(uint64_t member_id) {
  finished_.insert(member_id);
  // Calls under way may still finish, until the lease expires.
  if (finished_.size() >= readers_) End(reader_died_ ? LeaseEnd::kReaderDied : LeaseEnd::kReleased);
}

void Lease::OnTimer() {
  // A late timer means that this process was stopped or starved, so renewals may be unread.
  const Nanos slack = ttl_ / 4;
  if (claimed_ && Now() - expiry_ > slack && !std::exchange(extended_, true)) {
    return timer_.Set(expiry_ = Now() + slack);
  }
  Expire();
}

void Lease::Abort(LeaseEnd how) {
  const std::shared_ptr<Lease> self = shared_from_this();
  calls_.FailAll(LeaseEnded(how));
  End(how);
}

void Lease::End(LeaseEnd how) {
  if (end_) return;
  end_ = how;
  const std::shared_ptr<Lease> self = shared_from_this();
  std::exchange(on_end_, nullptr)(how);
  calls_.WhenEmpty([self, how]() REQUIRES_ENGINE {
    self->timer_.Cancel();
    self->returned_ = true;
    for (const auto& watcher : std::exchange(self->watchers_, {})) watcher->Raise(how);
  });
}

void Lease::Watch(const std::shared_ptr<Signal<LeaseEnd>>& watcher) {
  if (returned_ && end_) return watcher->Raise(*end_);
  std::erase_if(watchers_, [](const auto& earlier) { return earlier->done(); });
  watchers_.push_back(watcher);
}

LeaseState Lease::Describe(std::string ticket) const {
  LeaseState state{std::move(ticket), index_->size(), {}, since_, claimed_};
  std::ranges::set_difference(holders_, finished_, std::back_inserter(state.holders));
  return state;
}

}  // namespace tensorferry
