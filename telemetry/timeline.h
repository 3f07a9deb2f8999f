#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

#include "telemetry/event.h"

namespace tensorferry {

// What a server did, kept only while a profiler keeps coming for it. Not thread-safe.
class Timeline {
 public:
  // After this long without a Collect, the profiler is taken for gone.
  static constexpr Nanos kLease = std::chrono::seconds(10);
  // Between two Collects. Later events are only counted.
  static constexpr size_t kMaxSpans = 1 << 18;
  static constexpr size_t kMaxSpanNameSize = 128;

  // A session and a peer; either may be empty.
  using Scope = std::pair<std::string, std::string>;
  // Spares looking a scope up again.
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

  // This alone needs no lock.
  bool on() const { return trace_id_.load(std::memory_order_relaxed) != 0; }
  // Only while it is on.
  void Add(const Event& event, std::string_view name, const std::string& session,
           const std::string& peer = {}, ScopeMemo* memo = nullptr);

  // For what has no peer and ends now. It may be off.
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

  // 0 if it is off.
  uint64_t trace_id(Instant now) const { return now <= expires_ ? trace_id_.load() : 0; }
  // Turns it on ahead of that profiler's first Collect, unless it is on.
  void Start(uint64_t trace_id, Instant now);
  // Turns it on for that trace_id, or with `stop` off, and swaps `batch`, which brings its room
  // along, for what there is.
  absl::Status Collect(uint64_t trace_id, bool stop, Instant now, Batch& batch);
  // Makes the next Collect the last. Returns whether one is due.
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
