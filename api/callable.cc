#include <numeric>

#include "api/callable_impl.h"
#include "api/session_impl.h"
#include "base/limits.h"
#include "graph/dot.h"

namespace tensorferry {
namespace {

absl::Status CopyNames(const std::vector<std::string>& names,
                       google::protobuf::RepeatedPtrField<std::string>& to) {
  for (const std::string& name : names) {
    if (!IsUtf8(name)) return Invalid("the name ", Quoted(name), " is not UTF-8");
    *to.Add() = name;
  }
  return absl::OkStatus();
}

std::vector<int> Iota(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Callable::Impl>> Session::Impl::RegisterStep(
    const StepSpec& spec, const CallableOptions& options,
    v1::PlanStepRequest::Purpose purpose) const {
  FERRY_RETURN_IF_ERROR(CheckOpen());
  if (options.max_in_flight < 1) return Invalid("max_in_flight must be at least 1");
  v1::PlanStepRequest request;
  request.set_member_id(ref.handle);
  request.set_purpose(purpose);
  FERRY_RETURN_IF_ERROR(CopyNames(spec.feeds, *request.mutable_feeds()));
  FERRY_RETURN_IF_ERROR(CopyNames(spec.fetches, *request.mutable_fetches()));
  FERRY_RETURN_IF_ERROR(CopyNames(spec.targets, *request.mutable_targets()));
  WorkerRuntime& runtime = *ref.runtime;
  const WaitLimit wait_limit{After(ref.TimeoutOf(options.timeout)), options.cancel};
  FERRY_ASSIGN_OR_RETURN(v1::StepPlan plan,
                         ref.client().PlanStep(request, {options.timeout, options.cancel}));
  for (const v1::Part& part : plan.parts()) {
    FERRY_RETURN_IF_ERROR(WithContext(
        part.worker(), CheckSize("its part of the step", part.ByteSizeLong(), kMaxPartSize)));
  }
  RegisteredStep::Caller caller{
      ref.engine(), ref.port, runtime.devices(), runtime.allocation_limit(),
      std::bind_front(&HeartbeatClient::CountStep, &runtime.heartbeat(), ref.handle)};
  auto callable = std::make_shared<Callable::Impl>(
      ref,
      std::make_shared<RegisteredStep>(std::move(caller), std::move(plan), options.max_in_flight));
  FERRY_RETURN_IF_ERROR(callable->Register(worker_name, wait_limit));
  return callable;
}

Callable::Impl::Impl(SessionRef ref, std::shared_ptr<RegisteredStep> registered)
    : ref(std::move(ref)),
      registered(std::move(registered)),
      every_feed_(Iota(this->registered->plan().feeds_size())),
      every_fetch_(Iota(this->registered->plan().fetches_size())) {}

absl::Status Callable::Impl::Register(const std::string& caller_name,
                                      const WaitLimit& wait_limit) const {
  const auto calls = registered->MakeRegistrations(caller_name);
  const std::vector<Future<void>> futures(calls.begin(), calls.end());
  {
    const ProgressEngine::Lock lock(*ref.engine());
    for (size_t i = 0; i < calls.size(); ++i) {
      ref.port->Begin(*calls[i], registered->plan().parts(static_cast<int>(i)).worker(),
                      TimeUntil(wait_limit.deadline));
    }
  }
  const std::stop_callback cancel(wait_limit.cancel, [&] {
    for (const Future<void>& future : futures) future.Cancel();
  });
  for (const Future<void>& future : futures) FERRY_RETURN_IF_ERROR(future.Wait());
  return absl::OkStatus();
}

Future<Fetches> Callable::Impl::Run(std::span<const TensorView> feeds,
                                    const StepOptions& options) const {
  auto step = std::make_shared<Step>(registered);
  const Fetches* fetches = &step->fetches();
  if (ref.forked()) {
    step->Refuse(ref.CheckProcess());
    return Future<Fetches>(std::move(step), fetches);
  }
  auto transfers = registered->Prepare(step->id(), every_feed_, feeds, every_fetch_, options);
  const ProgressEngine::Lock lock(*ref.engine());
  transfers.ok() ? step->Begin(*std::move(transfers), ref.TimeoutOf(options.timeout))
                 : step->Refuse(transfers.status());
  return Future<Fetches>(std::move(step), fetches);
}

void Callable::Impl::Release() const {
  if (ref.forked()) return;
  const ProgressEngine::Lock lock(*ref.engine());
  registered->Release();
}

bool Callable::Impl::IsCurrent() const {
  const ProgressEngine::Lock lock(*ref.engine());
  return registered->IsCurrent();
}

Callable::Callable(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
Callable::Callable(Callable&&) noexcept = default;
Callable& Callable::operator=(Callable&&) noexcept = default;
Callable::~Callable() = default;

Future<Fetches> Callable::Run(const std::vector<TensorView>& feeds,
                              const StepOptions& options) const {
  return impl_->Run(feeds, options);
}

void Callable::Release() { impl_->Release(); }

std::string Callable::ToDot() const { return tensorferry::ToDot(impl_->registered->plan()); }

}  // namespace tensorferry
