#include "telemetry/timeline.h"

namespace tensorferry {

void Timeline::Add(const Event& event, std::string_view name, const std::string& session,
                   const std::string& peer, ScopeMemo* memo) {
  if (event.end > expires_) [[unlikely]] {
    trace_id_ = 0;
    return Begin({});
  }
  if (batch_.spans.size() == kMaxSpans) [[unlikely]] {
    ++batch_.dropped;
    return;
  }
  ScopeMemo unkept;
  ScopeMemo& scope = memo != nullptr ? *memo : unkept;
  if (scope.batch != batch_number_) scope = {batch_number_, IndexOf(session, peer)};
  name = name.substr(0, kMaxSpanNameSize);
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

void Timeline::Start(uint64_t trace_id, Instant now) {
  if (this->trace_id(now) != 0) return;
  Begin({});
  trace_id_ = trace_id;
  expires_ = now + kLease;
}

absl::Status Timeline::Collect(uint64_t trace_id, bool stop, Instant now, Batch& batch) {
  if (trace_id == 0) return absl::InvalidArgumentError("a trace needs an id other than 0");
  if (trace_id != trace_id_) Start(trace_id, now);
  if (trace_id != trace_id_) return absl::AlreadyExistsError("another trace is recording");
  std::swap(batch, batch_);
  batch.last = stop || closed_;
  Begin(batch.last ? Batch() : std::move(batch_));
  trace_id_ = batch.last ? 0 : trace_id;
  expires_ = now + kLease;
  return absl::OkStatus();
}

bool Timeline::Close(Instant now) {
  closed_ = true;
  return trace_id(now) != 0;
}

}  // namespace tensorferry
