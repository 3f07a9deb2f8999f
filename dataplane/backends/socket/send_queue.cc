#include "dataplane/backends/socket/send_queue.h"

#include <algorithm>

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// A batch takes about this long, so that no route is left with much more to do than the others.
constexpr double kBatchSeconds = 0.002;
constexpr uint64_t kMinBatchSize = 64 << 10;
constexpr uint64_t kFirstBatchSize = 256 << 10;
constexpr Nanos kRatePeriod = 4ms;
// A period for StreamCount must cover slow start, and enough batches that one more is no gain.
constexpr Nanos kMinCountPeriod = 15ms;
constexpr int kRoundTripsInPeriod = 16;
constexpr uint64_t kBytesInPeriodForEachStream = 1 << 20;
// From here on, the kernel's default buffers limit one connection to about 10 Gbit/s.
constexpr Nanos kLongRoundTrip = 2ms;
// Lending pages costs a round trip for the confirmation. It must save about as much in copying.
constexpr uint64_t kMinBytesToLend = 256 << 10;
constexpr uint64_t kCopiedBytesPerNanosecond = 2;

}  // namespace

void SendQueue::SetRoundTrip(Nanos round_trip) {
  const MutexLock lock(mutex_);
  round_trip_ = round_trip;
  streams_ = StreamCount(round_trip >= kLongRoundTrip ? kMaxPoolStreams / 2 : 1);
}

void SendQueue::Add(Segment whole_piece) {
  const SendingPull& pull = *whole_piece.piece->pull;
  const MutexLock lock(mutex_);
  Waiting& waiting = waiting_[pull.is_large];
  waiting.bytes += whole_piece.size;
  waiting.by_channel[pull.id.channel].push_back(std::move(whole_piece));
}

SendQueue::Taker& SendQueue::AddTaker(size_t route, size_t slot, bool can_lend) {
  const MutexLock lock(mutex_);
  meter_ = {.since = Now()};
  return takers_.emplace_back(Taker{route, slot, can_lend});
}

SendQueue::Demand SendQueue::DemandNow() const {
  return {waiting_[0].bytes > 0, waiting_[1].bytes > 0, static_cast<size_t>(streams_.count())};
}

SendQueue::Demand SendQueue::demand() const {
  const MutexLock lock(mutex_);
  return DemandNow();
}

bool SendQueue::active() const {
  const MutexLock lock(mutex_);
  return waiting_[0].bytes + waiting_[1].bytes + unacknowledged_bytes_ > 0;
}

bool SendQueue::Rouse(Taker& taker) {
  const MutexLock lock(mutex_);
  return std::exchange(taker.asleep, false);
}

bool SendQueue::HasLentPages(const Taker& taker, const SendingPull& pull) const {
  const auto is_of_pull = [&](const Segment& segment) {
    return segment.piece->pull.get() == &pull;
  };
  const MutexLock lock(mutex_);
  return std::ranges::any_of(taker.unacknowledged, [&](const Batch& batch) {
    return batch.lends_pages && std::ranges::any_of(batch.segments, is_of_pull);
  });
}

std::vector<std::shared_ptr<SendingPull>> SendQueue::DropWaiting() {
  std::vector<std::shared_ptr<SendingPull>> pulls;
  const MutexLock lock(mutex_);
  for (Waiting& waiting : waiting_) {
    for (const auto& [channel, segments] : std::exchange(waiting, {}).by_channel) {
      for (const Segment& segment : segments) pulls.push_back(segment.piece->pull);
    }
  }
  return pulls;
}

Batch SendQueue::Take(Taker& taker, uint64_t& limit) {
  const MutexLock lock(mutex_);
  limit = taker.rate == 0 ? kFirstBatchSize
                          : std::clamp<uint64_t>(static_cast<uint64_t>(taker.rate * kBatchSeconds),
                                                 kMinBatchSize, kMaxSegmentSize);
  Batch batch;
  uint64_t backlog = 0;
  for (Demand demand = DemandNow(); batch.size == 0 && demand.Includes(taker.slot);
       demand = DemandNow()) {
    // Mid-sized messages have a stream of their own, so the pool's prefer large ones.
    Waiting& waiting = waiting_[taker.slot > 0 && demand.large];
    if (WouldFinishLast(taker, waiting, std::min(limit, waiting.bytes))) break;
    backlog = waiting.bytes + unacknowledged_bytes_;
    batch = Cut(waiting, limit);
  }
  taker.asleep = batch.size == 0;
  if (taker.asleep) return batch;

  // A copy is reused once it has arrived, while a failed stream might still deliver its pages.
  const auto is_copy = [](const Segment& segment) { return segment.piece->is_copy; };
  batch.lends_pages =
      taker.can_lend && std::ranges::none_of(batch.segments, is_copy) &&
      (batch.segments[0].piece->pull->lent_pages ||
       backlog >=
           std::max<uint64_t>(kMinBytesToLend, round_trip_.count() * kCopiedBytesPerNanosecond));
  for (const Segment& segment : batch.segments) {
    if (batch.lends_pages) segment.piece->pull->lent_pages = true;
  }
  if (taker.unacknowledged.empty()) taker.meter.since = Now();
  if (unacknowledged_bytes_ == 0) meter_.since = taker.meter.since;
  taker.unacknowledged_bytes += batch.size;
  unacknowledged_bytes_ += batch.size;
  taker.unacknowledged.push_back(batch);
  return batch;
}

// Near the end of the queue, a much slower route would still be busy when a faster one had done it
// all.
bool SendQueue::WouldFinishLast(const Taker& taker, const Waiting& waiting, uint64_t size) const {
  const auto seconds = [](const Taker& each, uint64_t more) {
    return static_cast<double>(each.unacknowledged_bytes + more) / each.rate;
  };
  return taker.rate > 0 && std::ranges::any_of(takers_, [&](const Taker& other) {
           return other.route != taker.route && other.slot == taker.slot && !other.asleep &&
                  other.rate > 2 * taker.rate &&
                  seconds(other, waiting.bytes) < seconds(taker, size);
         });
}

Batch SendQueue::Cut(Waiting& waiting, uint64_t limit) {
  Batch batch;
  while (waiting.bytes > 0 && batch.size < limit && batch.segments.size() < kMaxSegmentsInBatch) {
    auto turn = waiting.by_channel.upper_bound(waiting.last_channel);
    if (turn == waiting.by_channel.end()) turn = waiting.by_channel.begin();
    waiting.last_channel = turn->first;
    Segment& next = turn->second.front();
    const SendingPull& pull = *next.piece->pull;
    uint64_t size = next.size;
    if (!pull.gate.closed()) {
      const uint64_t room = limit - batch.size;
      // It leaves no sliver for a batch of its own.
      if (!pull.keeps_pieces_whole && size > room + kMinBatchSize / 2) size = room;
      size = std::min<uint64_t>(size, kMaxSegmentSize);
      batch.segments.push_back({next.piece, next.offset, size});
      batch.size += size;
    }
    waiting.bytes -= size;
    next.offset += size;
    if ((next.size -= size) == 0) turn->second.pop_front();
    if (turn->second.empty()) waiting.by_channel.erase(turn);
  }
  return batch;
}

std::optional<SendQueue::Acknowledged> SendQueue::Acknowledge(Taker& taker, uint64_t count) {
  const MutexLock lock(mutex_);
  if (count < taker.acknowledged || count - taker.acknowledged > taker.unacknowledged.size())
    return std::nullopt;
  Acknowledged result;
  uint64_t bytes = 0;
  for (; taker.acknowledged < count; ++taker.acknowledged, taker.unacknowledged.pop_front()) {
    for (const Segment& segment : taker.unacknowledged.front().segments) {
      bytes += segment.size;
      if ((segment.piece->unacknowledged -= segment.size) == 0)
        result.whole_pieces.push_back(segment.piece);
    }
  }
  if (bytes == 0) return result;
  taker.unacknowledged_bytes -= bytes;
  unacknowledged_bytes_ -= bytes;
  const Instant now = Now();
  taker.meter.Count(bytes, now);
  if (taker.meter.busy >= kRatePeriod) {
    const double rate = taker.meter.TakeRate();
    taker.rate = taker.rate == 0 ? rate : (taker.rate + rate) / 2;
  }
  meter_.Count(bytes, now);
  result.demand_changed = EndPeriodIfDue();
  return result;
}

bool SendQueue::EndPeriodIfDue() {
  const int before = streams_.count();
  if (meter_.busy < std::max(kMinCountPeriod, kRoundTripsInPeriod * round_trip_) ||
      meter_.bytes < before * kBytesInPeriodForEachStream) {
    return false;
  }
  streams_.OnPeriod(meter_.TakeRate());
  return streams_.count() != before;
}

void SendQueue::Retire(Taker& taker) {
  const MutexLock lock(mutex_);
  for (; !taker.unacknowledged.empty(); taker.unacknowledged.pop_back()) {
    auto& segments = taker.unacknowledged.back().segments;
    for (auto segment = segments.rbegin(); segment != segments.rend(); ++segment) {
      SendingPull& pull = *segment->piece->pull;
      pull.lost_a_stream = true;
      if (pull.gate.closed()) continue;
      Waiting& waiting = waiting_[pull.is_large];
      waiting.bytes += segment->size;
      waiting.by_channel[pull.id.channel].push_front(std::move(*segment));
    }
  }
  unacknowledged_bytes_ -= std::exchange(taker.unacknowledged_bytes, 0);
  taker.rate = 0;
  meter_ = {.since = Now()};
}

void SendQueue::RemoveTaker(Taker& taker) {
  const MutexLock lock(mutex_);
  takers_.remove_if([&](const Taker& each) { return &each == &taker; });
}

}  // namespace tensorferry
