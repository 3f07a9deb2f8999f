#include "base/text.h"
#include "jobs/consumer/job_consumer.h"
#include "tensorferry/worker.h"
#include "worker/worker_runtime.h"

namespace tensorferry {

struct Consumer::Impl {
  Impl(std::shared_ptr<WorkerRuntime> worker, const ConsumeOptions& options)
      : runtime(std::move(worker)),
        timeout(runtime->TimeoutOf(options.timeout)),
        consumer(*runtime, options) {}

  const std::shared_ptr<WorkerRuntime> runtime;
  const absl::Duration timeout;
  ProcessLocal<JobConsumer> consumer;
};

absl::StatusOr<Consumer> Worker::Consume(std::string_view job, const ConsumeOptions& options) {
  FERRY_RETURN_IF_ERROR(runtime_->fork_guard().Check());
  auto impl = std::make_unique<Consumer::Impl>(runtime_, options);
  const absl::Status status =
      impl->consumer->Start(std::string(job), {After(impl->timeout), options.cancel});
  if (status.ok()) return Consumer(std::move(impl));
  return WithContext(absl::StrCat(name(), " cannot consume the job ", Quoted(job)), status);
}

Consumer::Consumer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Consumer::Consumer(Consumer&&) noexcept = default;
Consumer& Consumer::operator=(Consumer&&) noexcept = default;
Consumer::~Consumer() = default;

absl::StatusOr<std::optional<Element>> Consumer::Next(const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(impl_->consumer.Check());
  auto element =
      impl_->consumer->Next({After(options.timeout.value_or(impl_->timeout)), options.cancel});
  if (element.ok()) return element;
  return WithContext("consuming " + Quoted(impl_->consumer->job().spec().name()), element.status());
}

absl::Status Consumer::Wait(const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(impl_->consumer.Check());
  return WithContext(
      "consuming " + Quoted(impl_->consumer->job().spec().name()),
      impl_->consumer->Wait({After(options.timeout.value_or(impl_->timeout)), options.cancel}));
}

int Consumer::epochs() const { return static_cast<int>(impl_->consumer->job().spec().epochs()); }

void Consumer::Close() {
  if (!impl_->consumer.forked()) impl_->consumer->Close(absl::CancelledError("it is closed"));
}

}  // namespace tensorferry
