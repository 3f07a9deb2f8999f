#include "control/monitoring/profiler.h"

#include "base/net/network.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kMaxLinger = 2s;

const std::string& NameOfClock() {
  static const auto* const name = new std::string(
      Printable(absl::StrCat(ReadLine("/proc/sys/kernel/random/boot_id"), " ", HostName(), " ",
                             ReadLine("/proc/self/timens_offsets"))));
  return *name;
}

// Fills one whole list at a time, which costs only a few instructions for each number.
template <typename Number, typename Read>
void Fill(google::protobuf::RepeatedField<Number>* list, const Timeline::Batch& batch, Read read) {
  const auto count = static_cast<int>(batch.spans.size());
  list->Reserve(count);
  Number* next = list->AddNAlreadyReserved(count);
  for (const Timeline::Span& span : batch.spans) *next++ = static_cast<Number>(read(span));
}

void Encode(const Timeline::Batch& batch, v1::Spans& spans) {
  using Span = const Timeline::Span&;
  for (const auto& [session, peer] : batch.scopes) {
    v1::Spans::Scope& scope = *spans.add_scopes();
    scope.set_session(session);
    scope.set_peer(peer);
  }
  if (batch.spans.empty()) return;
  Fill(spans.mutable_begin_ns(), batch, [](Span s) { return NanosecondsOf(s.event.begin); });
  Fill(spans.mutable_end_ns(), batch, [](Span s) { return NanosecondsOf(s.event.end); });
  Fill(spans.mutable_activities(), batch, [](Span s) { return s.event.activity; });
  Fill(spans.mutable_steps(), batch, [](Span s) { return s.event.step; });
  Fill(spans.mutable_sizes(), batch, [](Span s) { return s.event.bytes; });
  Fill(spans.mutable_transports(), batch, [](Span s) { return s.event.transport; });
  Fill(spans.mutable_codes(), batch, [](Span s) { return s.event.code; });
  Fill(spans.mutable_scope_indices(), batch, [](Span s) { return s.scope; });
  Fill(spans.mutable_name_sizes(), batch, [](Span s) { return s.name_size; });
  spans.mutable_names()->assign(batch.names.begin(), batch.names.end());
}

}  // namespace

absl::StatusOr<v1::RecordResponse> Profiler::Record(const v1::RecordRequest& request) {
  if (!with_timeline_) return absl::UnimplementedError("this server has no timeline");
  absl::Status status;
  const Instant now = Now();
  with_timeline_([&](Timeline& timeline) {
    status = timeline.Collect(request.id(), request.stop(), now, batch_);
  });
  FERRY_RETURN_IF_ERROR(status);
  v1::RecordResponse response;
  response.set_now_ns(NanosecondsOf(now));
  response.set_clock(NameOfClock());
  response.set_dropped(batch_.dropped);
  response.set_last(batch_.last);
  Encode(batch_, *response.mutable_spans());
  if (batch_.last) batch_ = {};
  return response;
}

void Profiler::AwaitLastCall() const {
  if (!with_timeline_) return;
  const WaitLimit wait_limit{Now() + kMaxLinger};
  bool is_due = false;
  do {
    with_timeline_([&](Timeline& timeline) { is_due = timeline.Close(Now()); });
  } while (is_due && wait_limit.Pause(5ms));
}

}  // namespace tensorferry
