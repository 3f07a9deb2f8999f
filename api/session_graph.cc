// Session's calls for its graph.

#include "api/callable_impl.h"
#include "api/graph_impl.h"
#include "api/session_impl.h"
#include "graph/executor/graph_service.h"
#include "graph/nodes.h"

namespace tensorferry {
namespace {

// A constant too large for gRPC. This worker keeps it until the workers that use it have read it.
struct HeldConstant {
  std::string node;
  uint64_t id;
  Tensor value;
};

// Copies the graph for the master, with a reference to `holder` in place of each large constant.
absl::Status ExtractLargeConstants(const v1::Graph& graph, const std::string& holder,
                                   v1::Graph& for_master, std::vector<HeldConstant>& held) {
  for (const v1::Node& node : graph.node()) {
    v1::Node& copy = *for_master.add_node() = node;
    if (!node.has_value() || CheckMayCrossGrpc(node.value()).ok()) continue;
    const absl::StatusOr<Tensor> value = ReadLiteral(node.value());
    FERRY_RETURN_IF_ERROR(AtNode(node.name(), value.status()));
    held.push_back({node.name(), RandomId(), *value});
    v1::Literal reference;
    reference.set_dtype(node.value().dtype());
    *reference.mutable_shape() = node.value().shape();
    reference.set_origin(node.value().origin());
    reference.mutable_held()->set_worker(holder);
    reference.mutable_held()->set_id(held.back().id);
    copy.mutable_value()->Swap(&reference);
  }
  return absl::OkStatus();
}

GraphService& GraphsOf(const WorkerSession& session) REQUIRES_ENGINE {
  return dynamic_cast<GraphService&>(*session.graphs);
}

}  // namespace

absl::StatusOr<uint64_t> Session::Extend(const Graph& graph, const CallOptions& options) {
  const Instant deadline = After(impl_->ref.TimeoutOf(options.timeout));
  std::vector<HeldConstant> held;
  auto version = [&]() -> absl::StatusOr<uint64_t> {
    FERRY_RETURN_IF_ERROR(graph.status());
    v1::ExtendSessionRequest request;
    FERRY_RETURN_IF_ERROR(
        ExtractLargeConstants(graph.impl_->graph, worker_name(), *request.mutable_graph(), held));
    FERRY_RETURN_IF_ERROR(impl_->With([&](const WorkerSession& session) REQUIRES_ENGINE {
      request.set_id(session.id);
      for (const HeldConstant& constant : held) GraphsOf(session).Hold(constant.id, constant.value);
    }));
    request.set_name(name());
    return impl_->ref.client().Extend(impl_->ref.handle, request, options);
  }();
  // After any other error the master may have the nodes, so their constants must stay.
  if (absl::IsInvalidArgument(version.status())) {
    std::ignore = impl_->With([&](const WorkerSession& session) REQUIRES_ENGINE {
      for (const HeldConstant& constant : held) GraphsOf(session).Drop(constant.id);
    });
  }
  FERRY_RETURN_IF_ERROR(impl_->InContext(version.status(), "cannot extend the graph"));
  if (held.empty()) return version;

  // Registering a step of the constants makes their workers read them, so this worker may leave.
  StepSpec constants;
  for (const HeldConstant& constant : held) constants.targets.push_back(constant.node);
  const auto delivered =
      impl_->RegisterStep(constants, {.timeout = TimeUntil(deadline), .cancel = options.cancel},
                          v1::PlanStepRequest::DELIVERY);
  if (delivered.ok()) return version;
  return WithContext("the graph was extended, but its large constants have not all been delivered",
                     delivered.status());
}

absl::StatusOr<Callable> Session::MakeCallable(const StepSpec& spec,
                                               const CallableOptions& options) {
  auto made = impl_->RegisterStep(spec, options, v1::PlanStepRequest::RUN);
  FERRY_RETURN_IF_ERROR(impl_->InContext(made.status(), "cannot prepare a step"));
  return Callable(*std::move(made));
}

absl::StatusOr<Fetches> Session::Run(const TensorGroup& feeds,
                                     const std::vector<std::string>& fetches,
                                     const std::vector<std::string>& targets,
                                     const StepOptions& options, const std::stop_token& cancel) {
  FERRY_RETURN_IF_ERROR(impl_->InContext(impl_->CheckOpen(), "cannot run a step"));
  const absl::Duration timeout = impl_->ref.TimeoutOf(options.timeout);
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
