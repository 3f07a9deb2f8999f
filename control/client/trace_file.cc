#include "control/client/trace_file.h"

#include <algorithm>
#include <queue>
#include <set>

#include "absl/strings/str_format.h"
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"
#include "telemetry/event.h"

namespace tensorferry {
namespace {

constexpr size_t kWriteSize = 1 << 20;

struct Span {
  int activity;
  int64_t begin;  // Since the trace began.
  int64_t end;
  const v1::Spans* batch;
  int index;
  std::string_view name;
};

std::string JsonString(std::string_view text) {
  return nlohmann::json(IsUtf8(text) ? std::string(text) : Printable(text)).dump();
}

std::string Microseconds(int64_t nanoseconds) {
  return absl::StrFormat("%d.%03d", nanoseconds / 1000, nanoseconds % 1000);
}

absl::Status AddSpans(const v1::Spans& batch, int64_t zero_ns, std::vector<Span>& spans) {
  absl::Status malformed = absl::DataLossError("its spans are malformed");
  for (int size : {batch.end_ns_size(), batch.activities_size(), batch.steps_size(),
                   batch.sizes_size(), batch.transports_size(), batch.codes_size(),
                   batch.scope_indices_size(), batch.name_sizes_size()}) {
    if (size != batch.begin_ns_size()) return malformed;
  }
  std::string_view names = batch.names();
  for (int i = 0; i < batch.begin_ns_size(); ++i) {
    if (batch.name_sizes(i) > names.size() ||
        std::cmp_greater_equal(batch.scope_indices(i), batch.scopes_size())) {
      return malformed;
    }
    // A span that began before the trace is cut off at the trace's start.
    const int64_t begin = std::max(batch.begin_ns(i), zero_ns) - zero_ns;
    const int64_t end = std::max(std::max(batch.end_ns(i), zero_ns) - zero_ns, begin);
    spans.push_back(
        {batch.activities(i), begin, end, &batch, i, names.substr(0, batch.name_sizes(i))});
    names.remove_prefix(batch.name_sizes(i));
  }
  return absl::OkStatus();
}

// Gives each span the lowest row that is free when it begins. Spans must come in order of start.
class RowAllocator {
 public:
  int Place(const Span& span) {
    for (; !busy_.empty() && busy_.top().first < span.begin; busy_.pop()) {
      free_.insert(busy_.top().second);
    }
    const int row = free_.empty() ? count_++ : free_.extract(free_.begin()).value();
    busy_.emplace(span.end, row);
    return row;
  }
  int count() const { return count_; }

 private:
  using Busy = std::pair<int64_t, int>;  // Until when, and which.
  std::priority_queue<Busy, std::vector<Busy>, std::greater<>> busy_;
  std::set<int> free_;
  int count_ = 0;
};

std::string ArgumentsOf(const Span& span) {
  const v1::Spans& batch = *span.batch;
  const v1::Spans::Scope& scope = batch.scopes(static_cast<int>(batch.scope_indices(span.index)));
  const auto code = static_cast<absl::StatusCode>(batch.codes(span.index));
  std::string text = absl::StrCat(R"("status":")", absl::StatusCodeToString(code), "\"");
  if (!scope.session().empty())
    absl::StrAppend(&text, R"(,"session":)", JsonString(scope.session()));
  if (!scope.peer().empty()) absl::StrAppend(&text, R"(,"peer":)", JsonString(scope.peer()));
  // As text, since a graph's steps have more digits than a double.
  if (const int64_t step = batch.steps(span.index))
    absl::StrAppend(&text, R"(,"step":")", step, "\"");
  if (const uint64_t size = batch.sizes(span.index)) absl::StrAppend(&text, R"(,"bytes":)", size);
  const int transport = batch.transports(span.index);
  if (transport != v1::TRANSPORT_UNSPECIFIED && v1::Transport_IsValid(transport)) {
    absl::StrAppend(&text, R"(,"transport":")", Absl(NameOf(static_cast<Transport>(transport))),
                    "\"");
  }
  return text;
}

class TraceWriter {
 public:
  explicit TraceWriter(OutputFile& file) : file_(file) {}

  absl::Status Add(const TracedServer& server) {
    std::vector<Span> spans;
    for (const v1::Spans& batch : server.batches) {
      FERRY_RETURN_IF_ERROR(WithContext(server.name, AddSpans(batch, server.zero_ns, spans)));
    }
    std::stable_sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) {
      return std::tie(a.activity, a.begin) < std::tie(b.activity, b.begin);
    });
    process_ = ++last_id_;
    Name("process_name", process_, server.name);
    for (auto first = spans.begin(); first != spans.end();) {
      const auto last = std::find_if(
          first, spans.end(), [&](const Span& span) { return span.activity != first->activity; });
      FERRY_RETURN_IF_ERROR(AddActivity({first, last}));
      first = last;
    }
    return absl::OkStatus();
  }

  absl::Status Finish() {
    text_ += "\n]}\n";
    return Flush();
  }

 private:
  absl::Status AddActivity(std::span<const Span> spans) {
    const absl::string_view activity = Absl(NameOf(static_cast<Activity>(spans[0].activity)));
    RowAllocator rows;
    for (const Span& span : spans) {
      Begin("X", last_id_ + 1 + rows.Place(span));
      absl::StrAppend(&text_, R"("cat":")", activity, R"(","name":)",
                      JsonString(span.name.empty() ? Std(activity) : span.name), R"(,"ts":)",
                      Microseconds(span.begin), R"(,"dur":)", Microseconds(span.end - span.begin),
                      R"(,"args":{)", ArgumentsOf(span), "}}");
      if (text_.size() >= kWriteSize) FERRY_RETURN_IF_ERROR(Flush());
    }
    for (int row = 0; row < rows.count(); ++row) Name("thread_name", ++last_id_, Std(activity));
    return absl::OkStatus();
  }

  void Begin(const char* phase, int row) {
    absl::StrAppend(&text_, std::exchange(separator_, ",\n"), R"({"ph":")", phase, R"(","pid":)",
                    process_, R"(,"tid":)", row, ",");
  }

  void Name(const char* what, int row, std::string_view name) {
    Begin("M", row);
    absl::StrAppend(&text_, R"("name":")", what, R"(","args":{"name":)", JsonString(name), "}}");
  }

  absl::Status Flush() {
    absl::Status status = file_.Append(std::as_bytes(std::span(text_)));
    text_.clear();
    return status;
  }

  OutputFile& file_;
  std::string text_ = R"({"displayTimeUnit":"ns","traceEvents":[)";
  const char* separator_ = "\n";
  int last_id_ = 0;  // Processes and rows share their numbers, as on Linux.
  int process_ = 0;
};

}  // namespace

absl::Status WriteTrace(const std::vector<TracedServer>& servers, OutputFile& file) {
  TraceWriter writer(file);
  for (const TracedServer& server : servers) FERRY_RETURN_IF_ERROR(writer.Add(server));
  return writer.Finish();
}

}  // namespace tensorferry
