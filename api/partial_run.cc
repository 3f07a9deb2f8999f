#include <algorithm>

#include "absl/cleanup/cleanup.h"

#include "api/callable_impl.h"
#include "api/session_impl.h"
#include "graph/nodes.h"

namespace tensorferry {
namespace {

bool SameTensor(const std::string& a, const std::string& b) {
  const absl::StatusOr<InputName> first = InputName::Parse(a);
  const absl::StatusOr<InputName> second = InputName::Parse(b);
  return first.ok() && second.ok() && first->node == second->node &&
         first->output == second->output;
}

// Marks one of the plan's feeds or fetches as used, and returns its index.
template <typename Declared>
absl::StatusOr<int> MarkUsed(const char* role, const std::string& name, const Declared& declared,
                             std::vector<bool>& used) {
  bool known = false;
  for (int i = 0; i < declared.size(); ++i) {
    if (!SameTensor(declared[i].tensor(), name)) continue;
    known = true;
    if (used[i]) continue;
    used[i] = true;
    return i;
  }
  return Invalid("the ", role, " ", Quoted(name),
                 known ? " has been named already" : " was not named when the partial run began");
}

bool All(const std::vector<bool>& flags) {
  return std::find(flags.begin(), flags.end(), false) == flags.end();
}

}  // namespace

class PartialRun::Impl {
 public:
  explicit Impl(std::shared_ptr<Callable::Impl> callable)
      : callable_(std::move(callable)),
        step_(std::make_shared<Step>(callable_->registered)),
        fed_(plan().feeds_size()),
        fetched_(plan().fetches_size()) {
    const ProgressEngine::Lock lock(*callable_->ref.engine());
    step_->Begin({}, absl::InfiniteDuration(), /*is_last=*/false);
  }

  absl::StatusOr<Fetches> Run(const TensorGroup& feeds, const std::vector<std::string>& fetches,
                              const StepOptions& options, const std::stop_token& cancel) {
    FERRY_RETURN_IF_ERROR(callable_->ref.CheckProcess());
    if (running_.exchange(true))
      return absl::FailedPreconditionError("another call of it is under way");
    const absl::Cleanup finished = [this] { running_ = false; };
    if (step_->done() && step_->status().ok()) {
      return absl::FailedPreconditionError("this partial run is over");
    }
    FERRY_ASSIGN_OR_RETURN(StepTransfers transfers, Prepare(feeds, fetches, options));
    std::shared_ptr<Signal<Fetches>> signal;
    {
      const ProgressEngine::Lock lock(*callable_->ref.engine());
      signal = step_->Continue(std::move(transfers), callable_->ref.TimeoutOf(options.timeout),
                               All(fed_) && All(fetched_));
    }
    const std::stop_callback on_cancel(cancel, [this] { Cancel(); });
    return Future<Fetches>(signal, &signal->value()).Wait();
  }

  void Cancel() const { future_.Cancel(); }

 private:
  const v1::StepPlan& plan() const { return callable_->registered->plan(); }

  // After an error, nothing has changed.
  absl::StatusOr<StepTransfers> Prepare(const TensorGroup& feeds,
                                        const std::vector<std::string>& fetches,
                                        const StepOptions& options) {
    std::vector<bool> fed = fed_;
    std::vector<bool> fetched = fetched_;
    std::vector<int> feed_indices;
    std::vector<int> fetch_indices;
    std::vector<TensorView> values;
    for (const auto& [name, value] : feeds) {
      FERRY_ASSIGN_OR_RETURN(feed_indices.emplace_back(),
                             MarkUsed("feed", name, plan().feeds(), fed));
      values.push_back(value);
    }
    for (const std::string& name : fetches) {
      FERRY_ASSIGN_OR_RETURN(const int index, MarkUsed("fetch", name, plan().fetches(), fetched));
      fetch_indices.push_back(index);
      for (uint32_t feed : plan().fetches(index).needs()) {
        if (fed.at(feed)) continue;
        return Invalid("the fetch ", Quoted(name), " needs the feed ",
                       Quoted(plan().feeds(static_cast<int>(feed)).tensor()), " first");
      }
    }
    auto transfers =
        callable_->registered->Prepare(step_->id(), feed_indices, values, fetch_indices, options);
    if (transfers.ok()) std::tie(fed_, fetched_) = std::tie(fed, fetched);
    return transfers;
  }

  const std::shared_ptr<Callable::Impl> callable_;
  const std::shared_ptr<Step> step_;
  const Future<void> future_{step_};   // Dropping it aborts the step.
  std::atomic<bool> running_ = false;  // Only the call that set it uses the two below.
  std::vector<bool> fed_;
  std::vector<bool> fetched_;
};

absl::StatusOr<PartialRun> Session::BeginPartialRun(const StepSpec& spec,
                                                    const CallOptions& options) {
  auto made = impl_->RegisterStep(spec, {1, options.timeout, options.cancel},
                                  v1::PlanStepRequest::PARTIAL_RUN);
  if (made.ok()) return PartialRun(std::make_unique<PartialRun::Impl>(*std::move(made)));
  return impl_->InContext(made.status(), "cannot begin a partial run");
}

PartialRun::PartialRun(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
PartialRun::PartialRun(PartialRun&&) noexcept = default;
PartialRun& PartialRun::operator=(PartialRun&&) noexcept = default;
PartialRun::~PartialRun() = default;

absl::StatusOr<Fetches> PartialRun::Run(const TensorGroup& feeds,
                                        const std::vector<std::string>& fetches,
                                        const StepOptions& options, const std::stop_token& cancel) {
  return impl_->Run(feeds, fetches, options, cancel);
}

void PartialRun::Cancel() { impl_->Cancel(); }

}  // namespace tensorferry
