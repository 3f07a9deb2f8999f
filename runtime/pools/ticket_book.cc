#include "runtime/pools/ticket_book.h"

#include <algorithm>

#include "absl/time/clock.h"

#include "base/status.h"
#include "runtime/pools/lease.h"

namespace tensorferry {
namespace {

constexpr size_t kLeastBetweenSweeps = 1000;

absl::Status TicketCrowdedOut() {
  return Error(absl::StatusCode::kAborted, "the ticket has expired early, since ", kTicketsKept,
               " newer ones have been used in the pool");
}

}  // namespace

void TicketBook::Horizon::Extend(const Ticket& ticket) {
  made = std::max(made, ticket.made());
  expiry = std::max(expiry, ticket.expiry());
}

absl::Status TicketBook::CheckOpen(const Ticket& ticket) const {
  if (const auto ended = ended_.find(ticket); ended != ended_.end())
    return LeaseEnded(ended->second);
  if (const absl::Duration late = absl::Now() - ticket.expiry(); late >= absl::ZeroDuration()) {
    return Error(absl::StatusCode::kAborted, "the ticket expired ",
                 absl::FormatDuration(absl::Ceil(late, absl::Milliseconds(1))),
                 " ago by the owner's clock, and there is no lease under it");
  }
  if (awaited_.contains(ticket)) return absl::OkStatus();
  if (expired_.Covers(ticket))
    return absl::AbortedError("the ticket expired before the owner's clock was set back");
  return crowded_out_.Covers(ticket) ? TicketCrowdedOut() : closed_;
}

void TicketBook::NoteEnd(const Ticket& ticket, LeaseEnd how) {
  ended_.emplace(ticket, how);
  if (ended_.size() >= sweep_at_) Sweep();
}

void TicketBook::Sweep() {
  const absl::Time now = absl::Now();
  for (auto next = ended_.begin(); next != ended_.end();) {
    const bool expired = next->first.expiry() <= now;
    if (expired) expired_.Extend(next->first);
    next = expired ? ended_.erase(next) : std::next(next);
  }
  for (; ended_.size() > kTicketsKept; ended_.erase(ended_.begin()))
    crowded_out_.Extend(ended_.begin()->first);
  sweep_at_ = ended_.size() + std::max(ended_.size() / 8, kLeastBetweenSweeps);
}

absl::StatusOr<EarlyUse*> TicketBook::UseOf(const Ticket& ticket) {
  FERRY_RETURN_IF_ERROR(CheckOpen(ticket));
  if (const auto found = awaited_.find(ticket); found != awaited_.end()) return &found->second->use;
  if (awaited_.size() >= kTicketsKept) {
    const Ticket oldest = std::min(ticket, awaited_.begin()->first);
    crowded_out_.Extend(oldest);
    if (oldest == ticket) return TicketCrowdedOut();
    Refuse(oldest, TicketCrowdedOut());
  }
  const auto awaited = std::make_shared<Awaited>(engine_, [this, ticket]() REQUIRES_ENGINE {
    Refuse(ticket, absl::AbortedError("the ticket expired before a lease was made under it"));
  });
  awaited->timer.Set(After(ticket.expiry() - absl::Now()));
  awaited_.emplace(ticket, awaited);
  return &awaited->use;
}

absl::Status TicketBook::Hold(const Ticket& ticket, ServedCall& call) {
  FERRY_ASSIGN_OR_RETURN(EarlyUse * use, UseOf(ticket));
  if (use->released.contains(call.caller_id())) return LeaseReleasedByCaller();
  use->callers.insert(call.caller_id());
  if (use->calls.size() == use->calls.capacity())
    std::erase_if(use->calls, [](const auto& earlier) { return earlier.expired(); });
  use->calls.push_back(call.weak_from_this());
  return absl::OkStatus();
}

void TicketBook::NoteRelease(const Ticket& ticket, uint64_t member_id) {
  if (const absl::StatusOr<EarlyUse*> use = UseOf(ticket); use.ok())
    (*use)->released.insert(member_id);
}

void TicketBook::OnDeparted(uint64_t member_id) {
  for (const auto& [ticket, awaited] : awaited_) {
    if (awaited->use.callers.contains(member_id)) awaited->use.departed.insert(member_id);
  }
}

EarlyUse TicketBook::Take(const Ticket& ticket) {
  const auto entry = awaited_.extract(ticket);
  if (entry.empty()) return {};
  entry.mapped()->timer.Cancel();
  engine_.Retire(entry.mapped());  // This may be its timer's task.
  return std::move(entry.mapped()->use);
}

void TicketBook::Refuse(Ticket ticket, const absl::Status& status) {
  const EarlyUse use = Take(ticket);
  for (const std::weak_ptr<ServedCall>& waiting : use.calls) {
    if (const std::shared_ptr<ServedCall> call = waiting.lock()) call->Fail(status);
  }
}

void TicketBook::Close(const absl::Status& status) {
  closed_.Update(status);
  while (!awaited_.empty()) Refuse(awaited_.begin()->first, status);
}

}  // namespace tensorferry
