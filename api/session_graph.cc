// Session's calls for its graph.

#include "api/callable_impl.h"
#include "api/graph_impl.h"
#include "api/session_impl.h"
#include "base/limits.h"
#include "graph/executor/graph_service.h"
#include "graph/nodes.h"
#include "graph/ops/literal.h"

namespace tensorferry {
namespace {

struct HeldConstant {
  std::string node;
  uint64_t id;
  Tensor value;
};

// Copies the graph, but for the values of its large constants.
absl::Status Split(const v1::Graph& graph, const std::string& holder, v1::Graph& for_master,
                   std::vector<HeldConstant>& held) {
  for (const v1::Node& node : graph.node()) {
    v1::Node& copy = *for_master.add_node() = node;
    if (!node.has_value() || CheckMayCrossGrpc(node.value()).ok()) continue;
    const absl::StatusOr<Tensor> value = ReadLiteral(node.value());
    FERRY_RETURN_IF_ERROR(AtNode(node.name(), value.status()));
    held.push_back({node.name(), RandomId(), *value});
    v1::Literal brief;
    brief.set_dtype(node.value().dtype());
    *brief.mutable_shape() = node.value().shape();
    brief.set_origin(node.value().origin());
    brief.mutable_held()->set_worker(holder);
    brief.mutable_held()->set_id(held.back().id);
    copy.mutable_value()->Swap(&brief);
  }
  return absl::OkStatus();
}

GraphService& GraphsOf(const WorkerSession& session) {
  return dynamic_cast<GraphService&>(*session.graphs);
}

absl::Status InContext(const char* what, const Session& session, const absl::Status& status) {
  return WithContext(absl::StrCat("cannot ", what, " in session ", Quoted(session.name())), status);
}

}  // namespace

absl::StatusOr<uint64_t> Session::Extend(const Graph& graph, const CallOptions& options) {
  const Instant deadline = After(options.timeout.value_or(impl_->runtime->timeout()));
  std::vector<HeldConstant> held;
  auto version = [&]() -> absl::StatusOr<uint64_t> {
    FERRY_RETURN_IF_ERROR(graph.status());
    v1::ExtendSessionRequest request;
    FERRY_RETURN_IF_ERROR(Split(graph.impl_->graph, worker_name(), *request.mutable_graph(), held));
    FERRY_RETURN_IF_ERROR(impl_->With([&](const WorkerSession& session) {
      request.set_id(session.id);
      for (const HeldConstant& constant : held) GraphsOf(session).Hold(constant.id, constant.value);
      return absl::OkStatus();
    }));
    request.set_name(name());
    return impl_->runtime->Extend(impl_->handle, request, options);
  }();
  // After any other error the master may have the nodes.
  if (absl::IsInvalidArgument(version.status())) {
    impl_
        ->With([&](const WorkerSession& session) {
          for (const HeldConstant& constant : held) GraphsOf(session).Drop(constant.id);
          return absl::OkStatus();
        })
        .IgnoreError();
  }
  if (!version.ok()) return InContext("extend the graph", *this, version.status());
  if (held.empty()) return version;

  // Registering them makes their workers fetch them, after which this one may leave.
  StepSpec constants;
  for (const HeldConstant& constant : held) constants.targets.push_back(constant.node);
  const absl::StatusOr<SessionAnchor> anchor = impl_->Anchor();
  const absl::Status delivered =
      anchor.ok() ? Callable::Impl::Make(*anchor, worker_name(), constants,
                                         {.timeout = TimeUntil(deadline), .cancel = options.cancel},
                                         v1::PlanStepRequest::DELIVERY)
                        .status()
                  : anchor.status();
  if (delivered.ok()) return version;
  return WithContext("the graph was extended, but its large constants have not all been delivered",
                     delivered);
}

absl::StatusOr<Callable> Session::MakeCallable(const StepSpec& spec,
                                               const CallableOptions& options) {
  const absl::StatusOr<SessionAnchor> anchor = impl_->Anchor();
  auto made = anchor.ok() ? Callable::Impl::Make(*anchor, worker_name(), spec, options,
                                                 v1::PlanStepRequest::RUN)
                          : anchor.status();
  if (!made.ok()) return InContext("prepare a step", *this, made.status());
  return Callable(*std::move(made));
}

absl::StatusOr<Fetches> Session::Run(const TensorGroup& feeds,
                                     const std::vector<std::string>& fetches,
                                     const std::vector<std::string>& targets,
                                     const StepOptions& options, const std::stop_token& cancel) {
  FERRY_RETURN_IF_ERROR(InContext("run a step", *this, impl_->Anchor().status()));
  const absl::Duration timeout = options.timeout.value_or(impl_->runtime->timeout());
  const Instant deadline = After(timeout);
  StepSpec spec{{}, fetches, targets};
  std::vector<TensorView> values;
  for (const auto& [feed, value] : feeds) {
    spec.feeds.push_back(feed);
    values.push_back(value);
  }
  StepOptions rest = options;
  std::shared_ptr<const Callable> callable = impl_->callables.Find(spec);
  if (callable == nullptr || !callable->impl_->IsCurrent()) {
    FERRY_ASSIGN_OR_RETURN(Callable made,
                           MakeCallable(spec, {.timeout = timeout, .cancel = cancel}));
    callable = std::make_shared<Callable>(std::move(made));
    impl_->callables.Put(spec, callable);
    rest.timeout = absl::Ceil(TimeUntil(deadline), absl::Milliseconds(1));
  }
  const Future<Fetches> step = callable->Run(values, rest);
  const std::stop_callback on_cancel(cancel, [&] { step.Cancel(); });
  return step.Wait();
}

}  // namespace tensorferry
