// Python functions as ops. The library's threads never take the GIL, which an exiting interpreter
// would not survive: a kernel, source or sink queues its call, and waits for a Python thread to
// make it.

#include "python/native/ops.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>

#include <condition_variable>
#include <list>
#include <mutex>
#include <variant>

#include "base/status.h"
#include "base/system.h"
#include "python/native/jobs.h"
#include "python/native/options.h"
#include "python/native/tensors.h"

namespace tensorferry::python {
namespace {

// Once taken, it is valid until Finish.
struct OpCall {
  void Finish(absl::Status status) {
    // A thread that a sink started may still be inside the context.
    const std::lock_guard lock(in_use);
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
  std::mutex in_use;
};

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

  // Null once it is closed.
  std::shared_ptr<OpCall> Take() const {
    std::unique_lock lock(state_->mutex);
    state_->changed.wait(lock, [this] { return state_->closed || !state_->calls.empty(); });
    if (state_->calls.empty()) return nullptr;
    std::shared_ptr<OpCall> call = std::move(state_->calls.front());
    state_->calls.pop_front();
    return call;
  }

  void Close() const {
    if (fork_guard_.forked()) return;
    const std::lock_guard lock(state_->mutex);
    state_->closed = true;
    for (const auto& call : std::exchange(state_->calls, {})) call->Finish(Closed());
    state_->changed.notify_all();
  }

 private:
  static absl::Status Closed() { return absl::CancelledError("the worker has stopped"); }

  struct State {
    template <typename Kind>
    absl::Status Call(size_t op, Kind& context) {
      const auto call = std::make_shared<OpCall>(op, &context, context.cancelled());
      if constexpr (std::is_same_v<Kind, OpContext>) {
        for (size_t i = 0; i < context.inputs().size(); ++i) {
          // Nothing would stop Python from writing a shared one.
          FERRY_ASSIGN_OR_RETURN(call->inputs.emplace_back(), context.OwnInput(i));
        }
      }
      std::future<absl::Status> outcome = call->outcome.get_future();
      {
        const std::lock_guard lock(mutex);
        if (closed) return Closed();
        calls.push_back(call);
        changed.notify_one();
      }
      return outcome.get();
    }

    std::mutex mutex;
    std::condition_variable changed;
    std::list<std::shared_ptr<OpCall>> calls;
    bool closed = false;
  };

  // A forked child has none of the threads that wait in it, and must not wait for them to leave.
  const ForkGuard fork_guard_;
  const std::shared_ptr<State> state_{new State, [guard = fork_guard_](State* unused) {
                                        if (!guard.forked()) delete unused;
                                      }};
  std::vector<Op> ops_;
};

// (node, attrs, inputs, GPU or -1).
nb::tuple Open(OpCall& call) {
  const auto& context = call.Context<OpContext>();
  nb::list inputs;
  for (Tensor& input : std::exchange(call.inputs, {})) inputs.append(std::move(input));
  const DeviceId device = context.device();
  return nb::make_tuple(context.node(), context.attrs(), inputs,
                        device.type == DeviceType::kGpu ? device.index : -1);
}

// (task, its index, epoch, args, a sink's path as bytes).
nb::tuple OpenTask(const OpCall& call) {
  const bool is_sink = std::holds_alternative<SinkContext*>(call.context);
  const TaskContext& context = is_sink ? static_cast<TaskContext&>(call.Context<SinkContext>())
                                       : call.Context<SourceContext>();
  const std::string path = is_sink ? call.Context<SinkContext>().path() : "";
  return nb::make_tuple(ToPython(context.task()), context.task_index(), context.epoch(),
                        context.args(), nb::bytes(path.data(), path.size()));
}

void Emit(const OpCall& call, nb::handle views, uintptr_t stream) {
  auto& context = call.Context<SourceContext>();
  absl::Status status;
  WithViews(views, [&](const auto& tensors) {
    WithoutGil([&] { status = context.Emit(tensors, Stream(stream)); });
  });
  Check(status);
}

nb::object NextElement(OpCall& call) {
  absl::StatusOr<std::optional<Element>> element = absl::CancelledError("the sink has returned");
  WithoutGil([&] {
    const std::lock_guard lock(call.in_use);
    if (SinkContext* const* context = std::get_if<SinkContext*>(&call.context))
      element = (*context)->Next();
  });
  return ToPython(Checked(std::move(element)));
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
      .def("open", &Open)
      .def("open_task", &OpenTask)
      .def("emit", &Emit)
      .def("next_element", &NextElement)
      .def("cancelled", [](const OpCall& call) { return call.cancelled.stop_requested(); })
      .def("set_output",
           [](const OpCall& call, size_t index, const HeldView& value, uintptr_t stream) {
             auto& context = call.Context<OpContext>();
             absl::Status status;
             WithoutGil([&] { status = context.CopyOutput(index, value.view, Stream(stream)); });
             Check(status);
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
              const std::vector<std::string>& inputs, const std::vector<std::string>& outputs,
              bool on_host, bool on_gpu) {
             queue.Add({name, inputs, outputs, nullptr, on_host, on_gpu}, kind);
           })
      .def("take",
           [](const OpQueue& queue) {
             std::shared_ptr<OpCall> call;
             WithoutGil([&] { call = queue.Take(); });
             return call;
           })
      .def("close", &OpQueue::Close);
}

}  // namespace tensorferry::python
