#include "dataplane/link/liveness_monitor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "dataplane/transport/peer_timeout.h"

namespace tensorferry {
namespace {

// A connection is given up earlier than its peer, so that there is time to replace it.
constexpr int kTicksUntilAsking = 2;
constexpr int kTicksUntilDead = 6;
// A peer that has just thawed answers the question before it answers the pings.
constexpr int kTicksAfterAnswer = 2;
constexpr Nanos kReclaimGrace = std::chrono::seconds(1);
constexpr int kMaxReclaimExtensions = 30;

}  // namespace

LivenessMonitor::LivenessMonitor(ProgressEngine& engine, Delegate& link, Nanos peer_timeout)
    : link_(link),
      peer_timeout_(peer_timeout),
      check_timer_(engine, std::bind_front(&LivenessMonitor::Check, this)),
      reclaim_timer_(engine, std::bind_front(&LivenessMonitor::OnReclaimOverdue, this)) {
  check_timer_.Set(Now() + peer_timeout_ / kTicksPerTimeout);
}

void LivenessMonitor::Check() {
  check_timer_.Set(Now() + peer_timeout_ / kTicksPerTimeout);
  if (const absl::Status status = link_.CheckProgress(kTicksUntilDead); !status.ok())
    link_.OnConnectionFailed(status);
  const bool heard = std::exchange(heard_, false);
  if (heard || !link_.ExpectsAnswer()) {
    silent_ticks_ = alive_at_ = 0;
    if (!heard) link_.OnIdle();
    return;
  }
  // On a slow network the peer's own pings may be stuck behind its bytes, so it must hear ours.
  silent_ticks_ = link_.HeardWithin(peer_timeout_ / kTicksPerTimeout) ? 0 : silent_ticks_ + 1;
  if (silent_ticks_ < alive_at_) alive_at_ = 0;
  if (silent_ticks_ >= kTicksPerTimeout) {
    return link_.FailAsLost(absl::StrCat("no answer for ",
                                         absl::FormatDuration(absl::FromChrono(peer_timeout_)),
                                         "; it is frozen or cut off"));
  }
  link_.Ping();
  if (silent_ticks_ == kTicksUntilAsking) link_.AskIfAlive();
  if (alive_at_ > 0 && silent_ticks_ >= std::max(kTicksUntilDead, alive_at_ + kTicksAfterAnswer)) {
    alive_at_ = 0;
    link_.OnConnectionFailed(
        absl::UnavailableError("nothing came through, although the peer is alive"));
  }
}

void LivenessMonitor::NoteBulkProgress() {
  heard_ = true;
  if (reclaim_timer_.is_set()) reclaim_timer_.Set(Now() + kReclaimGrace);
}

void LivenessMonitor::BeginReclaim() {
  if (reclaims_++ > 0) return;
  extensions_ = 0;
  ExtendReclaim();
}

void LivenessMonitor::EndReclaim() {
  if (--reclaims_ == 0) reclaim_timer_.Cancel();
}

void LivenessMonitor::ExtendReclaim() {
  ++extensions_;
  ponged_ = false;
  if (link_.HasOpenGrants()) link_.Ping();
  reclaim_timer_.Set(Now() + kReclaimGrace);
}

void LivenessMonitor::OnReclaimOverdue() {
  // A peer that answers is only waiting for its GPU to finish reading.
  if (ponged_ && link_.HasOpenGrants() && extensions_ < kMaxReclaimExtensions)
    return ExtendReclaim();
  link_.OnConnectionFailed(absl::UnavailableError(
      "it stopped answering, so a cancelled transfer closed the link by force"));
}

void LivenessMonitor::Stop() {
  check_timer_.Cancel();
  reclaim_timer_.Cancel();
}

}  // namespace tensorferry
