#include "tensorferry/trace.h"

#include <optional>

#include "api/client_impl.h"
#include "base/mutex.h"
#include "base/text.h"
#include "control/client/trace_collector.h"

namespace tensorferry {
namespace {

absl::Status CannotWrite(const std::string& path, const absl::Status& status) {
  return WithContext("cannot write the trace to " + Quoted(path), status);
}

// Collects a Trace's spans, and writes its file once. Any thread may call it.
class Recording {
 public:
  Recording(const HostPort& master, const Trust& trust, std::string path,
            std::unique_ptr<OutputFile> file)
      : path_(std::move(path)), file_(std::move(file)), collector_(master, trust) {}

  absl::Status Start(const WaitLimit& wait_limit) { return collector_.Start(wait_limit); }

  absl::StatusOr<TraceInfo> Finish() {
    const MutexLock lock(mutex_);
    if (!outcome_) outcome_ = Write(collector_.Stop());
    return *outcome_;
  }

 private:
  absl::StatusOr<TraceInfo> Write(const TraceCollector::Result& result) {
    FERRY_RETURN_IF_ERROR(CannotWrite(path_, WriteTrace(result.servers, *file_)));
    FERRY_RETURN_IF_ERROR(CannotWrite(path_, file_->Commit()));
    TraceInfo info{{}, result.spans, result.dropped, result.problems};
    for (const TracedServer& server : result.servers) info.servers.push_back(server.name);
    return info;
  }

  const std::string path_;
  const std::unique_ptr<OutputFile> file_;
  TraceCollector collector_;
  Mutex mutex_;
  std::optional<absl::StatusOr<TraceInfo>> outcome_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

class Trace::Impl : public ProcessLocal<Recording> {
  using ProcessLocal::ProcessLocal;
};

absl::StatusOr<Trace> Client::StartTrace(const std::string& path, const CallOptions& options) {
  absl::StatusOr<std::unique_ptr<OutputFile>> file = OutputFile::Create(path);
  FERRY_RETURN_IF_ERROR(CannotWrite(path, file.status()));
  FERRY_RETURN_IF_ERROR(impl_->CheckProcess());
  auto trace =
      std::make_unique<Trace::Impl>(impl_->master(), impl_->trust(), path, *std::move(file));
  FERRY_RETURN_IF_ERROR(WithContext("cannot trace", (*trace)->Start(impl_->LimitOf(options))));
  return Trace(std::move(trace));
}

Trace::Trace(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Trace::Trace(Trace&&) noexcept = default;
Trace& Trace::operator=(Trace&&) noexcept = default;
Trace::~Trace() = default;

absl::StatusOr<TraceInfo> Trace::Finish() {
  FERRY_RETURN_IF_ERROR(impl_->Check());
  return (*impl_)->Finish();
}

}  // namespace tensorferry
