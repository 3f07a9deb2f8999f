#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"

#include "base/clock.h"
#include "base/mutex.h"
#include "dataplane/backends/socket/protocol.h"
#include "dataplane/backends/socket/stream_count.h"
#include "dataplane/transport/memory_gate.h"

namespace tensorferry {

// What the threads know of one pull that they send.
struct SendingPull {
  PullId id;
  bool is_large = false;  // Too large for the streams that the engine's poller drives.
  bool keeps_pieces_whole = false;
  MemoryGate gate = {};
  std::atomic<bool> lent_pages = false;
  std::atomic<bool> lost_a_stream = false;
  std::atomic<uint64_t> written = 0;  // Bytes that were sent twice count twice.
  // For the engine, and null once the pull has stopped. It gets a piece's offset, or an error.
  std::function<void(const absl::StatusOr<uint64_t>&)> report = nullptr;
  BulkSend::Listener* listener = nullptr;
};

// A BulkPiece. Its source may be used only inside its pull's gate.
struct SendingPiece {
  std::shared_ptr<SendingPull> pull;
  uint64_t offset;
  const Payload* source;
  bool is_copy;
  uint64_t unacknowledged;  // Under the queue's mutex.
};

struct Segment {
  uint64_t source_offset() const { return piece->is_copy ? offset - piece->offset : offset; }

  std::shared_ptr<SendingPiece> piece;
  uint64_t offset;  // In its message.
  uint64_t size;
};

struct Batch {
  absl::InlinedVector<Segment, kMaxSegmentsInBatch> segments;
  uint64_t size = 0;
  bool lends_pages = false;
};

// The bytes that one link has yet to deliver. Each stream takes a batch whenever its socket has
// room, so each route gets a share by its speed. A batch stays here until it is acknowledged, and
// goes to another stream if its own fails. Any thread may call it.
class SendQueue {
 public:
  // Bytes a second, over the time in which there was something to deliver.
  struct Meter {
    void Count(uint64_t more, Instant now) {
      bytes += more;
      busy += now - std::exchange(since, now);
    }
    double TakeRate() {
      return static_cast<double>(std::exchange(bytes, 0)) /
             std::chrono::duration<double>(std::exchange(busy, {})).count();
    }

    uint64_t bytes = 0;
    Nanos busy = {};
    Instant since = {};
  };

  // The queue's record of one stream. Only the queue uses its members.
  struct Taker {
    size_t route;
    size_t slot;
    bool can_lend;
    bool asleep = false;
    std::deque<Batch> unacknowledged = {};
    uint64_t unacknowledged_bytes = 0;
    uint64_t acknowledged = 0;
    Meter meter = {};
    double rate = 0;  // 0 until it is known.
  };

  // Which slots of a route have something to take.
  struct Demand {
    bool Includes(size_t slot) const {
      return slot == 0 ? small : slot <= streams && (large || (small && streams > 1));
    }

    bool small;
    bool large;
    size_t streams;
  };

  struct Acknowledged {
    absl::InlinedVector<std::shared_ptr<SendingPiece>, kMaxSegmentsInBatch> whole_pieces;
    bool demand_changed = false;
  };

  // For the engine.

  // That of the first route, before anything is added.
  void SetRoundTrip(Nanos round_trip);
  void Add(Segment whole_piece);
  Taker& AddTaker(size_t route, size_t slot, bool can_lend);
  Demand demand() const;
  // Whether anything waits, or has not been acknowledged.
  bool active() const;
  // Whether the taker had found nothing to take, and so must be woken.
  bool Rouse(Taker& taker);
  bool HasLentPages(const Taker& taker, const SendingPull& pull) const;
  // Empties the queue, and returns the pulls that were waiting in it.
  std::vector<std::shared_ptr<SendingPull>> DropWaiting();

  // For a stream.

  // Empty if there is nothing for it. `limit` gets the size of a full batch at this stream's speed.
  Batch Take(Taker& taker, uint64_t& limit);
  // `count` is of all its batches so far. Nothing if it has not taken that many.
  std::optional<Acknowledged> Acknowledge(Taker& taker, uint64_t count);
  // Puts back its unacknowledged batches. The taker stays valid until RemoveTaker.
  void Retire(Taker& taker);
  void RemoveTaker(Taker& taker);

 private:
  // The segments of one size of message. Channels take turns, and each keeps its order.
  struct Waiting {
    std::map<uint32_t, std::deque<Segment>> by_channel;
    uint32_t last_channel = 0;
    uint64_t bytes = 0;
  };

  Demand DemandNow() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool WouldFinishLast(const Taker& taker, const Waiting& waiting, uint64_t size) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static Batch Cut(Waiting& waiting, uint64_t limit);
  // Whether the number of streams has changed.
  bool EndPeriodIfDue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::array<Waiting, 2> waiting_ ABSL_GUARDED_BY(mutex_);  // By is_large.
  std::list<Taker> takers_ ABSL_GUARDED_BY(mutex_);
  uint64_t unacknowledged_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Nanos round_trip_ ABSL_GUARDED_BY(mutex_) = {};
  Meter meter_ ABSL_GUARDED_BY(mutex_);
  StreamCount streams_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
