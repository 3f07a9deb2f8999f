#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "telemetry/event.h"

namespace tensorferry {

// Buffers a server's spans while a client traces it. The client calls Collect repeatedly, and each
// call renews a lease. A worker's timeline belongs to its ProgressEngine and is guarded by the
// engine lock; the master has one too. Only on() is thread-safe.
class Timeline {
 public:
  // After this long without a Collect, recording stops.
  static constexpr Nanos kLease = std::chrono::seconds(10);
  // The most spans between two Collects. Further events are only counted.
  static constexpr size_t kMaxSpans = 1 << 18;
  static constexpr size_t kMaxSpanNameSize = 128;

  // A session and a peer; either may be empty.
  using Scope = std::pair<std::string, std::string>;
  // A caller may keep one of these, so that Add need not look its scope up each time.
  struct ScopeMemo {
    uint32_t batch = 0;
    uint32_t index = 0;
  };

  struct Span {
    Event event;
    uint32_t scope;
    uint32_t name_size;
  };

  struct Batch {
    std::vector<Span> spans;
    std::vector<char> names;  // End to end.
    std::vector<Scope> scopes;
    uint64_t dropped = 0;
    bool last = false;
  };

  bool on() const { return trace_id_.load(std::memory_order_relaxed) != 0; }
  // Call it only while on().
  void Add(const Event& event, std::string_view name, const std::string& session,
           const std::string& peer = {}, ScopeMemo* memo = nullptr);

  // Adds a span that has no peer and ends now. Does nothing unless on().
  void AddSince(Instant begin, Activity activity, std::string_view name, const std::string& session,
                const absl::Status& status, int64_t step = 0) {
    if (!on()) return;
    Add({.begin = begin,
         .end = Now(),
         .step = step,
         .activity = activity,
         .code = Event::CodeOf(status)},
        name, session);
  }

  // The trace that is being recorded, or 0.
  uint64_t trace_id(Instant now) const { return now <= expires_ ? trace_id_.load() : 0; }
  // Starts recording before that trace's first Collect, unless a trace is being recorded already.
  void Start(uint64_t trace_id, Instant now);
  // Returns the spans so far in `batch`, whose old buffers are reused. Then records for that trace,
  // unless `stop` is set.
  absl::Status Collect(uint64_t trace_id, bool stop, Instant now, Batch& batch);
  // Makes the next Collect the last. Returns whether a client is expected to call it.
  bool Close(Instant now);

 private:
  uint32_t IndexOf(const std::string& session, const std::string& peer);
  void Begin(Batch batch);

  std::atomic<uint64_t> trace_id_ = 0;
  Instant expires_;
  bool closed_ = false;
  uint32_t batch_number_ = 0;
  Batch batch_;
  absl::flat_hash_map<Scope, uint32_t> indices_;
};

}  // namespace tensorferry
