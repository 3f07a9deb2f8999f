// Python functions as ops. The library's threads never take the GIL, which an exiting interpreter
// would not survive: a kernel, source or sink queues its call, and waits for a Python thread to
// make it.

#include <list>
#include <variant>

#include "base/mutex.h"
#include "base/status.h"
#include "base/system.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/tensors.h"

namespace tensorferry::python {
namespace {

// One call of a Python op. The library's thread waits for `outcome`, while the Python thread that
// took the call uses `context` and then calls Finish.
struct OpCall {
  void Finish(absl::Status status) {
    // A thread that a sink started may still be inside the context.
    const MutexLock lock(in_use);
    context = {};
    outcome.set_value(std::move(status));
  }
  template <typename Kind>
  Kind& Context() const {
    if (!std::holds_alternative<Kind*>(context)) throw nb::value_error("the op's call is over");
    return *std::get<Kind*>(context);
  }

  size_t op = 0;
  std::variant<std::monostate, OpContext*, SourceContext*, SinkContext*> context;
  std::stop_token cancelled;
  std::vector<Tensor> inputs;
  std::promise<absl::Status> outcome;
  Mutex in_use;  // Keeps Finish waiting while NextOfSink uses `context` without the GIL.
};

// One worker's Python ops, and their calls that no Python thread has taken yet. OpThreads in
// _graphs/ops.py owns it. The ops share its state, so they may outlive it.
class OpQueue {
 public:
  void Add(Op op, const std::string& kind) {
    const auto call = [state = state_, number = ops_.size()](auto& context) {
      return state->Call(number, context);
    };
    if (kind == "kernel") op.kernel = call;
    if (kind == "source") op.source = call;
    if (kind == "sink") op.sink = call;
    ops_.push_back(std::move(op));
  }
  const std::vector<Op>& ops() const { return ops_; }

  // Waits for a call. Returns nothing once the queue is closed.
  std::optional<std::shared_ptr<OpCall>> Take() const {
    const MutexLock lock(state_->mutex);
    state_->changed.Wait(state_->mutex, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex) {
      return state_->closed || !state_->calls.empty();
    });
    if (state_->calls.empty()) return std::nullopt;
    std::shared_ptr<OpCall> call = std::move(state_->calls.front());
    state_->calls.pop_front();
    return call;
  }

  void Close() const {
    if (fork_guard_.forked()) return;
    const MutexLock lock(state_->mutex);
    state_->closed = true;
    for (const auto& call : std::exchange(state_->calls, {})) call->Finish(Closed());
    state_->changed.NotifyAll();
  }

 private:
  static absl::Status Closed() { return absl::CancelledError("the worker has stopped"); }

  struct State {
    template <typename Kind>
    absl::Status Call(size_t op, Kind& context) {
      const auto call = std::make_shared<OpCall>(op, &context, context.cancelled());
      if constexpr (std::is_same_v<Kind, OpContext>) {
        for (size_t i = 0; i < context.inputs().size(); ++i) {
          // Python may write to its inputs, so they must not be shared.
          FERRY_ASSIGN_OR_RETURN(call->inputs.emplace_back(), context.OwnInput(i));
        }
      }
      std::future<absl::Status> outcome = call->outcome.get_future();
      {
        const MutexLock lock(mutex);
        if (closed) return Closed();
        calls.push_back(call);
        changed.NotifyOne();
      }
      return outcome.get();
    }

    Mutex mutex;
    CondVar changed;
    std::list<std::shared_ptr<OpCall>> calls ABSL_GUARDED_BY(mutex);
    bool closed ABSL_GUARDED_BY(mutex) = false;
  };

  // A forked child leaks the state: destroying it would wait for threads that the child lacks.
  const ForkGuard fork_guard_;
  const std::shared_ptr<State> state_{new State, [guard = fork_guard_](State* unused) {
                                        if (!guard.forked()) delete unused;
                                      }};
  std::vector<Op> ops_;
};

// A kernel's node, attrs, inputs, and GPU or -1.
auto OpenKernel(OpCall& call) {
  const auto& context = call.Context<OpContext>();
  return std::tuple(context.node(), context.attrs(), std::exchange(call.inputs, {}),
                    GpuIndexOf(context.device()));
}

// A source's or sink's task, that task's index and epoch, the args, and a sink's path.
auto OpenTask(const OpCall& call) {
  const bool is_sink = std::holds_alternative<SinkContext*>(call.context);
  const TaskContext& context = is_sink ? static_cast<TaskContext&>(call.Context<SinkContext>())
                                       : call.Context<SourceContext>();
  return std::tuple(ToRow(context.task()), context.task_index(), context.epoch(), context.args(),
                    ToBytes(is_sink ? call.Context<SinkContext>().path() : ""));
}

void Emit(const OpCall& call, ViewOrDict views, const nb::bytes& structure, uintptr_t stream) {
  auto& context = call.Context<SourceContext>();
  if (!nb::isinstance<nb::dict>(views)) {
    const TensorView& view = nb::cast<const HeldView&>(views).view;
    return Check(WithoutGil([&] { return context.Emit(view, Stream(stream)); }));
  }
  const TensorGroup group = GroupOf(nb::borrow<nb::dict>(views));
  const std::string nesting = FromBytes(structure);
  Check(WithoutGil([&] { return context.EmitNested(group, nesting, Stream(stream)); }));
}

std::optional<ElementRow> NextOfSink(OpCall& call) {
  return ToRow(Checked(WithoutGil([&]() -> absl::StatusOr<std::optional<Element>> {
    const MutexLock lock(call.in_use);
    SinkContext* const* context = std::get_if<SinkContext*>(&call.context);
    if (context == nullptr) return absl::CancelledError("the sink has returned");
    return (*context)->Next();
  })));
}

absl::StatusCode CodeNamed(const std::string& name) {
  for (int code = 1; code <= static_cast<int>(absl::StatusCode::kUnauthenticated); ++code) {
    if (absl::StatusCodeToString(absl::StatusCode{code}) == name) return absl::StatusCode{code};
  }
  return absl::StatusCode::kUnknown;
}

}  // namespace

std::vector<Op> OpsOf(nb::handle queue) { return nb::cast<const OpQueue&>(queue).ops(); }

void BindOps(nb::module_& module) {
  nb::class_<OpCall>(module, "OpCall")
      .def_ro("op", &OpCall::op)
      .def("open_kernel", &OpenKernel)
      .def("open_task", &OpenTask)
      .def("emit", &Emit)
      .def("next_element", &NextOfSink)
      .def("cancelled", [](const OpCall& call) { return call.cancelled.stop_requested(); })
      .def("set_output",
           [](const OpCall& call, size_t index, const HeldView& value, uintptr_t stream) {
             auto& context = call.Context<OpContext>();
             Check(
                 WithoutGil([&] { return context.CopyOutput(index, value.view, Stream(stream)); }));
           })
      .def("succeed", [](OpCall& call) { WithoutGil([&] { call.Finish(absl::OkStatus()); }); })
      .def("fail", [](OpCall& call, const std::string& code, const nb::bytes& message) {
        const absl::Status status(CodeNamed(code), {message.c_str(), message.size()});
        WithoutGil([&] { call.Finish(status); });
      });

  nb::class_<OpQueue>(module, "OpQueue")
      .def(nb::init<>())
      .def("add",
           [](OpQueue& queue, const std::string& name, const std::string& kind,
              const Strings& inputs, const Strings& outputs, bool on_host, bool on_gpu) {
             queue.Add({name, inputs, outputs, nullptr, on_host, on_gpu}, kind);
           })
      .def("take", [](const OpQueue& queue) { return WithoutGil([&] { return queue.Take(); }); })
      .def("close", &OpQueue::Close);
}

}  // namespace tensorferry::python
