#include "dataplane/backends/socket/stream_count.h"

#include <algorithm>
#include <utility>

#include "dataplane/backends/socket/protocol.h"

namespace tensorferry {
namespace {

// Twice as many must give this much, and half as many keep this much.
constexpr double kGainToWiden = 1.15;
constexpr double kShareToNarrow = 0.95;
// In periods. A trial takes two.
constexpr int kMinTrialBackoff = 8;
constexpr int kMaxTrialBackoff = 128;

}  // namespace

void StreamCount::OnPeriod(double rate) {
  if (std::exchange(warming_up_, false)) return;
  if (count_ == settled_) {
    settled_rate_ = settled_rate_ == 0 ? rate : (settled_rate_ + rate) / 2;
    if (--periods_to_wait_ <= 0) BeginTrial();
  } else if (rate >= settled_rate_ * (trying_more_ ? kGainToWiden : kShareToNarrow)) {
    settled_ = count_;
    settled_rate_ = rate;
    periods_to_wait_ = backoff_ = kMinTrialBackoff;
    if (trying_more_ ? count_ < kMaxPoolStreams : count_ > 1) BeginTrial();
  } else {
    count_ = settled_;
    warming_up_ = true;
    trying_more_ = !trying_more_;
    periods_to_wait_ = backoff_ = std::clamp(2 * backoff_, kMinTrialBackoff, kMaxTrialBackoff);
  }
}

void StreamCount::BeginTrial() {
  if (settled_ == 1 || settled_ == kMaxPoolStreams) trying_more_ = settled_ == 1;
  count_ = trying_more_ ? 2 * settled_ : settled_ / 2;
  warming_up_ = true;
}

}  // namespace tensorferry
