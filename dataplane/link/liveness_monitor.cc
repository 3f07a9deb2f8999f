#include "dataplane/link/liveness_monitor.h"

#include "absl/strings/str_cat.h"

namespace tensorferry {
namespace {

// Silence is counted in checks rather than time, so a process that was itself stopped does not
// blame its peers.
constexpr int kChecksPerTimeout = 10;
constexpr Nanos kReclaimGrace = std::chrono::seconds(1);
constexpr int kMaxReclaimExtensions = 30;

}  // namespace

LivenessMonitor::LivenessMonitor(ProgressEngine& engine, Delegate& link, Nanos peer_timeout)
    : link_(link),
      peer_timeout_(peer_timeout),
      check_timer_(engine, std::bind_front(&LivenessMonitor::Check, this)),
      reclaim_timer_(engine, std::bind_front(&LivenessMonitor::OnReclaimOverdue, this)) {
  check_timer_.Set(Now() + peer_timeout_ / kChecksPerTimeout);
}

void LivenessMonitor::Check() {
  check_timer_.Set(Now() + peer_timeout_ / kChecksPerTimeout);
  if (std::exchange(heard_, false)) {
    silent_checks_ = 0;
  } else if (!link_.ExpectsAnswer()) {
    silent_checks_ = 0;
    link_.OnIdle();
  } else {
    // On a slow network the peer's own pings may be stuck behind its bytes, so it must hear ours.
    silent_checks_ = link_.HeardWithin(peer_timeout_ / kChecksPerTimeout) ? 0 : silent_checks_ + 1;
    if (silent_checks_ < kChecksPerTimeout) return link_.Ping();
    link_.FailAsLost(absl::StrCat("no answer for ",
                                  absl::FormatDuration(absl::FromChrono(peer_timeout_)),
                                  "; it is frozen or cut off"));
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
  link_.FailAsLost("it stopped answering, so a cancelled transfer closed the link by force");
}

void LivenessMonitor::Stop() {
  check_timer_.Cancel();
  reclaim_timer_.Cancel();
}

}  // namespace tensorferry
