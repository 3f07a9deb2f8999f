#include "telemetry/timeline.h"

#include <algorithm>

namespace tensorferry {

void Timeline::Add(const Event& event, std::string_view name, const std::string& session,
                   const std::string& peer, ScopeMemo* memo) {
  if (event.end > expires_) [[unlikely]] {
    profiler_ = 0;
    return Begin({});
  }
  if (batch_.spans.size() == kMaxSpans) [[unlikely]] {
    ++batch_.dropped;
    return;
  }
  ScopeMemo unkept;
  ScopeMemo& scope = memo != nullptr ? *memo : unkept;
  if (scope.batch != batch_number_) scope = {batch_number_, IndexOf(session, peer)};
  name = name.substr(0, kLongestName);
  batch_.names.insert(batch_.names.end(), name.begin(), name.end());
  batch_.spans.push_back({event, scope.index, static_cast<uint32_t>(name.size())});
}

uint32_t Timeline::IndexOf(const std::string& session, const std::string& peer) {
  const auto [entry, is_new] = indices_.try_emplace({session, peer}, batch_.scopes.size());
  if (is_new) batch_.scopes.push_back(entry->first);
  return entry->second;
}

void Timeline::Begin(Batch batch) {
  batch.spans.clear();
  batch.names.clear();
  batch_ = {std::move(batch.spans), std::move(batch.names), {}};
  indices_.clear();
  ++batch_number_;
}

void Timeline::Expect(uint64_t profiler, Instant now) {
  if (this->profiler(now) != 0) return;
  Begin({});
  profiler_ = profiler;
  expires_ = now + kLease;
}

absl::Status Timeline::Collect(uint64_t profiler, bool stop, Instant now, Batch& batch) {
  if (profiler == 0) return absl::InvalidArgumentError("a trace needs an id other than 0");
  if (profiler != profiler_) Expect(profiler, now);
  if (profiler != profiler_) return absl::AlreadyExistsError("another trace is recording");
  std::swap(batch, batch_);
  batch.last = stop || closed_;
  Begin(batch.last ? Batch() : std::move(batch_));
  profiler_ = batch.last ? 0 : profiler;
  expires_ = now + kLease;
  return absl::OkStatus();
}

bool Timeline::Close(Instant now) {
  closed_ = true;
  return profiler(now) != 0;
}

}  // namespace tensorferry
