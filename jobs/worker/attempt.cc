#include "jobs/worker/attempt.h"

#include "base/limits.h"
#include "base/ownership.h"
#include "devices/blocking_ops.h"
#include "graph/nodes.h"
#include "graph/ops/builtin_ops.h"
#include "jobs/specs.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {

template <typename Base>
class Attempt::Context : public Base {
 public:
  Context(Attempt& attempt, const v1::OpUse& use)
      : attempt_(attempt), args_(ReadAttrs(use.args()).value_or(Attrs())) {}

  const Task& task() const override { return attempt_.task_; }
  int64_t task_index() const override { return static_cast<int64_t>(attempt_.assignment_.index()); }
  int64_t epoch() const override { return attempt_.assignment_.epoch(); }
  const Attrs& args() const override { return args_; }
  std::stop_token cancelled() const override { return attempt_.cancel_.get_token(); }

 protected:
  Attempt& attempt_;

 private:
  const Attrs args_;
};

class Attempt::Source : public Context<SourceContext> {
 public:
  static constexpr auto kKind = v1::OpSignature::SOURCE;
  static constexpr auto kUserOp = &Op::source;
  static constexpr auto kBuiltIn = &ReadTensorFile;

  using Context::Context;
  absl::Status Emit(const TensorView& tensor, void* stream) override {
    return attempt_.Emit(tensor, {}, stream);
  }
  absl::Status Emit(const TensorGroup& group, void* stream) override {
    return attempt_.Emit(group, {}, stream);
  }
  absl::Status EmitNested(const TensorGroup& group, const std::string& structure,
                          void* stream) override {
    return attempt_.Emit(group, structure, stream);
  }
};

class Attempt::Sink : public Context<SinkContext> {
 public:
  static constexpr auto kKind = v1::OpSignature::SINK;
  static constexpr auto kUserOp = &Op::sink;
  static constexpr auto kBuiltIn = &WriteSafetensors;

  using Context::Context;
  const std::string& path() const override { return path_; }
  absl::StatusOr<std::optional<Element>> Next() override {
    auto next = attempt_.to_sink_.Pop(cancelled());
    attempt_.last_progress_ = Now();
    return next;
  }

 private:
  const std::string path_ = OutputPathOf(*attempt_.job_, attempt_.assignment_.index());
};

Attempt::Attempt(std::shared_ptr<TaskEnv> env, std::shared_ptr<const v1::Job> job,
                 v1::Assignment assignment)
    : env_(std::move(env)),
      job_(std::move(job)),
      assignment_(std::move(assignment)),
      task_{assignment_.name(), assignment_.start(), assignment_.stop()} {}

// Beginning and ending.

void Attempt::Start(KernelThreads& threads, std::shared_ptr<SessionPort> port) {
  port_ = std::move(port);
  last_progress_ = Now();
  ++env_->busy;
  const auto busy = std::make_shared<Guard<struct BusyTag>>([env = env_] { --env->busy; });
  const auto launch = [&](absl::Status (Attempt::*run)(), bool is_last) {
    const absl::Status started = threads.Submit([self = shared_from_this(), busy, run, is_last] {
      const Instant begin = Now();
      const absl::Status status = self->concluded_ ? absl::OkStatus() : (*self.*run)();
      if (is_last) self->AddToTimeline(begin, status);
      if (!status.ok() || is_last)
        self->Conclude(status.ok() ? Report::FINISHED : Report::FAILED, status);
    });
    if (!started.ok()) Conclude(Report::FAILED, started);
  };
  launch(&Attempt::RunSource, /*is_last=*/!has_sink());
  if (has_sink()) launch(&Attempt::RunSink, /*is_last=*/true);
}

void Attempt::AddToTimeline(Instant begin, const absl::Status& status) const {
  ProgressEngine& engine = *env_->engine;
  const ProgressEngine::Lock lock(engine);
  if (!engine.timeline().on()) return;
  const std::string name = absl::StrCat(job_->spec().name(), ": task ", assignment_.index(),
                                        task_.name.empty() ? "" : " ", task_.name);
  engine.timeline().AddSince(begin, Activity::kTask, name, "", status, assignment_.epoch());
}

void Attempt::Conclude(Report::Outcome outcome, const absl::Status& error) {
  if (concluded_.exchange(true)) return;
  Report report;
  report.set_job(job_->id());
  report.set_turn(assignment_.turn());
  report.set_attempt(assignment_.attempt());
  report.set_outcome(outcome);
  report.set_error(Printable(Std(error.message().substr(0, kMaxTaskErrorSize))));
  report.set_elements(elements_);
  cancel_.request_stop();
  const MutexLock lock(env_->mutex);
  env_->unreported.emplace(assignment_.attempt(), std::move(report));
  env_->changed.notify_all();
}

void Attempt::FailIfStalled(Instant now) {
  const absl::Duration timeout = absl::Milliseconds(job_->spec().stall_timeout_ms());
  if (now < After(timeout, last_progress_)) return;
  Conclude(Report::FAILED, Error(absl::StatusCode::kDeadlineExceeded, "it was stuck for ",
                                 absl::FormatDuration(timeout), " after ", elements_.load(),
                                 " elements (the job's stall_timeout)"));
}

// The ops.

template <typename OpContext>
absl::Status Attempt::CallOp(const v1::OpUse& use, OpContext& context) {
  if (const OpRegistry::Entry* entry = env_->ops->Find(use.op(), OpContext::kKind)) {
    return CallUsersCode(entry->op.*OpContext::kUserOp, context);
  }
  if (!IsFileOp(use.op())) return Invalid("the worker has no op ", Quoted(use.op()));
  if (env_->open_to_anyone && env_->dirs.allows_all()) {
    return absl::PermissionDeniedError(
        "the worker or its master is --insecure, so tasks on files need the worker's --data-dirs");
  }
  FERRY_ASSIGN_OR_RETURN(const Device* host, env_->devices.Find(DeviceId()));
  const FileOpEnv env{env_->dirs, *host, env_->allocation_limit};
  return CallUsersCode(std::bind_front(OpContext::kBuiltIn, env), context);
}

absl::Status Attempt::RunSource() {
  Source source(*this, job_->dataset().source());
  FERRY_RETURN_IF_ERROR(CallOp(job_->dataset().source(), source));
  if (concluded_) return ElementQueue::Unwanted();  // The source may have stopped early.
  return has_sink() ? to_sink_.Push(std::nullopt, cancel_.get_token())
                    : Send(TensorGroup(), {}, nullptr, /*is_end=*/true);
}

absl::Status Attempt::RunSink() {
  Sink sink(*this, job_->spec().output().sink());
  FERRY_RETURN_IF_ERROR(WithContext("the sink", CallOp(job_->spec().output().sink(), sink)));
  FERRY_ASSIGN_OR_RETURN(const std::optional<Element> left, sink.Next());
  return left ? Invalid("the sink returned before it had taken every element") : absl::OkStatus();
}

// Elements.

template <typename Tensors>
absl::Status Attempt::Emit(const Tensors& tensors, const std::string& structure, void* stream) {
  if (concluded_) return ElementQueue::Unwanted();
  absl::Status status;
  if (has_sink()) {
    Element element;
    element.task = static_cast<int64_t>(assignment_.index());
    element.index = static_cast<int64_t>(elements_);
    element.structure = structure;
    status = CheckSize("the structure", structure.size(), kMaxStructureSize);
    if (status.ok()) status = CopyToHost(tensors, stream, element);
    if (status.ok()) status = to_sink_.Push(std::move(element), cancel_.get_token());
  } else if (elements_ >= assignment_.first_element()) {
    status = Send(tensors, structure, stream, /*is_end=*/false);
  }
  // Fail now, since a source that ignored the error and went on would leave a gap.
  if (!status.ok())
    Conclude(Report::FAILED, WithContext(absl::StrCat("element ", elements_.load()), status));
  ++elements_;
  last_progress_ = Now();
  return status;
}

template <typename Tensors>
absl::Status Attempt::Send(const Tensors& tensors, const std::string& structure, void* stream,
                           bool is_end) {
  v1::ElementTag tag;
  tag.set_turn(assignment_.turn());
  tag.set_task(assignment_.index());
  tag.set_epoch(assignment_.epoch());
  tag.set_first_element(assignment_.first_element());
  tag.set_index(elements_);
  if (is_end) tag.set_end_of_attempt(assignment_.attempt());
  const auto send = std::make_shared<SendOperation>(
      env_->engine, KeyOfConsumer(assignment_.consumer()), tag.SerializeAsString());
  Locator locator(env_->devices);
  FERRY_RETURN_IF_ERROR(send->SetTensors(tensors, locator));
  FERRY_RETURN_IF_ERROR(send->SetStructure(structure));
  FERRY_ASSIGN_OR_RETURN(send->payload.earlier_work, locator.RecordEvents(stream));
  FERRY_RETURN_IF_ERROR(send->envelope.CheckLimits());

  last_progress_ = kNever;
  {
    const ProgressEngine::Lock lock(*env_->engine);
    port_->Begin(*send, assignment_.consumer_worker(), absl::InfiniteDuration());
  }
  const std::stop_callback cancel(cancel_.get_token(), [&send] { send->Cancel(); });
  absl::Status status = send->Wait(absl::InfiniteDuration());
  if (!status.ok()) Conclude(Report::UNDELIVERED, status);
  return status;
}

absl::Status Attempt::CopyToHost(const TensorView& tensor, void* stream, Element& element) const {
  FERRY_ASSIGN_OR_RETURN(Gpu * gpu,
                         AwaitTensor(env_->devices, tensor, stream, cancel_.get_token()));
  FERRY_ASSIGN_OR_RETURN(const Device* host, env_->devices.Find(DeviceId()));
  FERRY_RETURN_IF_ERROR(CheckTaskMemory(tensor.byte_size(), env_->allocation_limit));
  FERRY_ASSIGN_OR_RETURN(element.tensor, host->Allocate(tensor.dtype, tensor.shape, tensor.origin));
  return CopyTensor(tensor, gpu, element.tensor.view(), nullptr);
}

absl::Status Attempt::CopyToHost(const TensorGroup& group, void* stream, Element& element) const {
  FERRY_RETURN_IF_ERROR(CheckDistinctNames(group));
  element.is_group = true;
  for (const auto& [name, tensor] : group) {
    FERRY_RETURN_IF_ERROR(WithContext(Quoted(name), CopyToHost(tensor, stream, element)));
    element.group.emplace_back(name, std::exchange(element.tensor, {}));
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
