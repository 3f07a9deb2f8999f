#include "graph/executor/part_run.h"

#include <thread>

#include "base/exhaustion.h"
#include "graph/executor/step_abort.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {
namespace {

// After this many nodes, the engine gets to poll its transfers.
constexpr size_t kMaxNodesPerRound = 256;
constexpr size_t kMaxUnconfirmedFetch = 32 << 10;

}  // namespace

PartRun::PartRun(std::shared_ptr<Part> part, ServedCall& call, int64_t step)
    : part_(std::move(part)),
      engine_(*part_->graph_env.engine),
      call_(call.shared_from_this()),
      step_(step),
      begun_at_(engine_.polled_at()),
      pending_counts_(part_->pending_counts),
      use_counts_(part_->use_counts),
      outputs_(use_counts_.size()) {}

void PartRun::Start() {
  part_->runs.insert(this);
  call_->OnEnd([self = shared_from_this()](const absl::Status& status) REQUIRES_ENGINE {
    self->part_->runs.erase(self.get());
    self->engine_.timeline().AddSince(self->begun_at_, Activity::kPart, "",
                                      self->part_->port->session(), status, self->step_);
    if (!status.ok()) self->Abort();
  });
  ready_.reserve(pending_counts_.size());
  for (uint32_t number = 0; number < pending_counts_.size(); ++number) {
    Part::Node& node = part_->nodes[number];
    if (node.is_ordered()) node.run_queue.push_back(this);
    if (node.run_queue.size() > 1) ++pending_counts_[number];
    if (pending_counts_[number] == 0) ready_.push_back(number);
  }
  RunReady();
}

void PartRun::DecrementPending(uint32_t node) {
  if (--pending_counts_[node] == 0) ready_.push_back(node);
}

// First in, first out, so variables are read before anything can assign them.
void PartRun::RunReady() {
  for (size_t count = 0; launched_ < ready_.size() && !call_->over(); ++count) {
    if (count == kMaxNodesPerRound) {
      return engine_.NextRound([self = shared_from_this()]() REQUIRES_ENGINE { self->RunReady(); });
    }
    Launch(ready_[launched_++]);
  }
  if (ended_ == pending_counts_.size()) call_->Answer();
}

void PartRun::Launch(uint32_t number) {
  const Part::Node& node = part_->nodes[number];
  std::vector<Tensor> inputs;
  inputs.reserve(node.inputs.size());
  for (uint32_t input : node.inputs) {
    inputs.push_back(--use_counts_[input] == 0 ? std::exchange(outputs_[input], {})
                                               : outputs_[input]);
  }
  if (node.kernel != nullptr) return Compute(number, std::move(inputs));
  if (!node.sends) return Receive(number);
  if (!inputs.empty()) return Send(number, std::move(inputs[0]));
  // A control edge between workers carries an empty tensor.
  TensorView nothing(static_cast<void*>(nullptr), DType::kUInt8, {0});
  nothing.device = node.device;
  Send(number, {std::move(nothing), nullptr});
}

void PartRun::Send(uint32_t number, Tensor tensor) {
  const Part::Node& node = part_->nodes[number];
  Rendezvous& rendezvous = *part_->port->rendezvous();
  const auto send =
      std::make_shared<SendOperation>(part_->graph_env.engine, Key{node.key, step_}, "");
  Locator locator(rendezvous.devices());
  absl::Status status = send->SetTensors(tensor.view(), locator);
  if (status.ok()) status = rendezvous.Continue(*send, node.peer, absl::InfiniteDuration());
  if (!status.ok()) return OnEnded(number, status);
  // Not waiting for a small fetch saves a round trip. If its send fails, so does the receive.
  if (node.with_caller && send->payload.at_hand() && send->payload.size() <= kMaxUnconfirmedFetch) {
    send->Then([tensor = std::move(tensor)] {});
    return OnEnded(number, status);
  }
  send->Then([self = shared_from_this(), send, number, held = std::move(tensor)]() REQUIRES_ENGINE {
    self->OnEnded(number, send->status());
    self->RunReady();
  });
}

void PartRun::Receive(uint32_t number) {
  const Part::Node& node = part_->nodes[number];
  const GraphEnv& graph_env = part_->graph_env;
  const auto receive = std::make_shared<ReceiveOperation>(graph_env.engine, Key{node.key, step_},
                                                          graph_env.allocation_limit);
  const absl::Status status = part_->port->rendezvous()->Receive(
      *receive, {.source = node.peer, .step = step_}, absl::InfiniteDuration());
  if (!status.ok()) return OnEnded(number, status);
  receive->Then([self = shared_from_this(), receive, number, &node]() REQUIRES_ENGINE {
    Tensor tensor = receive->TakeTensor();
    absl::Status outcome = receive->status();
    if (outcome.ok() && tensor.view().device != node.device) {
      outcome = absl::DataLossError("a tensor was sent to the wrong device");
    }
    self->StoreOutput(node.first_output, std::move(tensor));
    self->OnEnded(number, outcome);
    self->RunReady();
  });
}

void PartRun::Compute(uint32_t number, std::vector<Tensor> inputs) {
  KernelCall call(*part_->nodes[number].kernel, std::move(inputs));
  if (call.RunsInline()) {
    const Instant begin = engine_.timeline().on() ? Now() : begun_at_;
    return OnComputed(number, call, begin, call.Run());
  }
  if (!cancel_.stop_possible()) cancel_ = std::stop_source();
  const absl::Status submitted =
      part_->graph_env.threads->Submit([self = shared_from_this(), number, call = std::move(call),
                                        cancelled = cancel_.get_token()]() mutable {
        const Instant begin = Now();
        const absl::Status status = self->aborted_ ? FailedElsewhere() : call.Run(cancelled);
        const ProgressEngine::Lock lock(self->engine_);
        --self->on_threads_;
        self->OnComputed(number, call, begin, status);
        self->RunReady();
      });
  if (!submitted.ok()) return OnEnded(number, submitted);
  ++on_threads_;
}

void PartRun::OnComputed(uint32_t number, KernelCall& call, Instant begin,
                         const absl::Status& status) {
  engine_.timeline().AddSince(begin, Activity::kOp, call.node(), part_->port->session(), status,
                              step_);
  uint32_t output = part_->nodes[number].first_output;
  for (std::optional<Tensor>& tensor : call.outputs()) {
    StoreOutput(output++, std::exchange(tensor, std::nullopt).value_or(Tensor()));
  }
  LeaveRunQueue(number);
  OnEnded(number, status);
}

void PartRun::StoreOutput(uint32_t output, Tensor tensor) {
  if (!call_->over() && use_counts_[output] > 0) outputs_[output] = std::move(tensor);
}

void PartRun::OnEnded(uint32_t number, const absl::Status& status) {
  // A failed receive's hint is wrong once the step is aborted, and only this end can remove it.
  if (!status.ok()) return call_->Fail(WithoutHint(status));
  ++ended_;
  for (uint32_t successor : part_->nodes[number].successors) DecrementPending(successor);
}

void PartRun::LeaveRunQueue(uint32_t number) {
  std::list<PartRun*>& run_queue = part_->nodes[number].run_queue;
  if (run_queue.empty()) return;
  if (run_queue.front() != this) return static_cast<void>(run_queue.remove(this));
  run_queue.pop_front();
  if (run_queue.empty()) return;
  PartRun& next = *run_queue.front();
  next.DecrementPending(number);
  engine_.Defer([run = next.shared_from_this()]() REQUIRES_ENGINE { run->RunReady(); });
}

void PartRun::Abort() {
  aborted_ = true;
  outputs_.clear();
  // Later steps must not wait even for a kernel that is still running, since it may never return.
  for (uint32_t number = 0; number < pending_counts_.size(); ++number) LeaveRunQueue(number);
  CancelKernels();
  SessionPort& port = *part_->port;
  if (port.rendezvous() == nullptr) return;
  port.rendezvous()->AbortGraphStep(step_, FailedElsewhere());
  if (!caller_is_lost_) return;
  for (const std::string& worker : part_->destinations) {
    SendOneWay(part_->graph_env.engine, port, worker, AbortRequest(step_));
  }
}

// request_stop runs the ops' stop callbacks, which must not run under the engine lock. It gets its
// own thread: a user's callback may block the callback thread, and stuck ops every kernel thread.
void PartRun::CancelKernels() {
  if (on_threads_ == 0) return;
  const auto request_stop = [cancel = cancel_] {
    CallbackThread::MarkCurrent();
    std::stop_source(cancel).request_stop();
  };
  if (CatchExhaustion([&] { std::thread(request_stop).detach(); }).ok()) return;
  engine_.PostCallback(request_stop);
}

}  // namespace tensorferry
