#include "graph/executor/graph_service.h"

#include "base/limits.h"
#include "graph/executor/part_run.h"
#include "graph/executor/step_abort.h"
#include "graph/nodes.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {
namespace {

absl::StatusOr<Payload> PayloadOf(const Tensor& tensor, Gpu* gpu) {
  FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, StridedBytes::From(tensor.view(), Access::kWrite));
  Payload payload;
  payload.Append(std::move(bytes), gpu);
  return payload;
}

}  // namespace

// Answers a register_part call once this worker knows the part's peers and has read its large
// constants. `service_` is valid only until the call is over.
class GraphService::Registration : public std::enable_shared_from_this<Registration> {
 public:
  Registration(GraphService& service, ServedCall& call, std::shared_ptr<Part> part)
      : service_(service),
        call_(call.shared_from_this()),
        part_(std::move(part)),
        timer_(*part_->graph_env.engine, [this]() REQUIRES_ENGINE { Advance(); }) {}

  void Start() REQUIRES_ENGINE {
    call_->OnEnd([self = shared_from_this()](const absl::Status&) REQUIRES_ENGINE {
      self->timer_.Cancel();
      for (const auto& read : std::exchange(self->reads_, {})) {
        if (!read->done()) read->Interrupt(absl::CancelledError(), absl::CancelledError());
      }
    });
    Advance();
  }

 private:
  void Advance() REQUIRES_ENGINE {
    if (call_->over()) return;
    if (service_.rendezvous_.version() < call_->request().register_part().session_version()) {
      return timer_.Set(Now() + std::chrono::milliseconds(2));
    }
    for (const Part::HeldConstant& constant : std::exchange(part_->held_constants, {})) {
      const absl::Status status = LoadConstant(*constant.kernel, constant.literal);
      if (!status.ok()) return call_->Fail(AtNode(constant.kernel->node, status));
    }
    if (pending_reads_ > 0) return;
    service_.parts_[call_->caller_id()][call_->request().register_part().id()] = part_;
    call_->Answer();
  }

  absl::Status LoadConstant(Kernel& kernel, const v1::Literal& literal) REQUIRES_ENGINE {
    const ConstantKey key = KeyOf(literal.held().id(), kernel.device->id);
    if (const auto found = service_.constants_.find(key); found != service_.constants_.end()) {
      SetConstant(kernel, found->second);
      return absl::OkStatus();
    }
    if (literal.held().worker().empty()) {
      return absl::UnavailableError("the worker that had its value has left the session");
    }
    FERRY_ASSIGN_OR_RETURN(const TensorView view, DescribeLiteral(literal));
    FERRY_RETURN_IF_ERROR(
        CheckSize("its value", view.byte_size(), part_->graph_env.allocation_limit));
    Gpu* gpu = kernel.device->gpu;
    const auto value = std::make_shared<Tensor>();
    const auto allocate = [device = Device{kernel.device->id, kernel.device->memory, gpu, nullptr},
                           view, value]() -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(*value, device.Allocate(view.dtype, view.shape, view.origin));
      return absl::OkStatus();
    };
    ++pending_reads_;
    if (gpu == nullptr) {
      FERRY_RETURN_IF_ERROR(allocate());
      return ReadConstant(kernel, literal, *value);
    }
    AfterCopy(*part_->graph_env.engine, gpu->Post(allocate),
              [self = shared_from_this(), &kernel, literal, value](absl::Status status)
                  REQUIRES_ENGINE {
                    if (self->call_->over()) return;
                    if (status.ok()) status = self->ReadConstant(kernel, literal, *value);
                    if (!status.ok()) self->call_->Fail(AtNode(kernel.node, status));
                  });
    return absl::OkStatus();
  }

  static void SetConstant(Kernel& kernel, const Tensor& value) {
    const MutexLock lock(kernel.constant_mutex);
    kernel.constant = value;
  }

  absl::Status ReadConstant(Kernel& kernel, const v1::Literal& literal, const Tensor& value)
      REQUIRES_ENGINE {
    SetConstant(kernel, value);
    const ConstantKey key = KeyOf(literal.held().id(), kernel.device->id);
    FERRY_ASSIGN_OR_RETURN(Payload destination, PayloadOf(value, kernel.device->gpu));
    v1::PeerRequest request;
    request.set_read_constant(literal.held().id());
    const auto read = reads_.emplace_back(
        std::make_shared<PeerCall>(part_->graph_env.engine, request.SerializeAsString(),
                                   "read the constant " + Quoted(kernel.node) + " from"));
    read->SetAnswerDestination(std::move(destination));
    part_->port->Continue(*read, literal.held().worker(), absl::InfiniteDuration());
    read->Then([self = shared_from_this(), read, key, value]() REQUIRES_ENGINE {
      if (!read->status().ok()) self->call_->Fail(read->status());
      if (self->call_->over()) return;
      self->service_.constants_[key] = value;
      --self->pending_reads_;
      self->Advance();
    });
    return absl::OkStatus();
  }

  GraphService& service_;
  const std::shared_ptr<ServedCall> call_;
  const std::shared_ptr<Part> part_;
  ProgressEngine::Timer timer_;
  std::vector<std::shared_ptr<PeerCall>> reads_;
  size_t pending_reads_ = 0;
};

bool GraphService::Serve(ServedCall& call) {
  const v1::PeerRequest& request = call.request();
  absl::Status status;
  if (request.has_run_part()) {
    status = Run(call);
  } else if (request.has_register_part()) {
    status = Register(call);
  } else if (request.has_read_constant()) {
    status = ReadConstant(call);
  } else if (request.has_release_part()) {
    parts_[call.caller_id()].erase(request.release_part());
    call.Answer();
  } else if (request.has_abort_step()) {
    // Deferred: aborting rejects messages, which must not happen inside a channel's callback.
    const int64_t step = request.abort_step();
    graph_env_.engine->Defer([port = rendezvous_.port(), step]() REQUIRES_ENGINE {
      if (Rendezvous* live = port->rendezvous()) live->AbortGraphStep(step, FailedElsewhere());
    });
    call.Answer();
  } else {
    return false;
  }
  if (!status.ok()) call.Fail(status);
  return true;
}

absl::Status GraphService::Register(ServedCall& call) {
  FERRY_RETURN_IF_ERROR(rendezvous_.CheckServing());
  if (parts_[call.caller_id()].size() >= kMaxCallables) {
    return Error(absl::StatusCode::kResourceExhausted, "it has the limit of ", kMaxCallables,
                 " callables from this worker; release some");
  }
  auto part = std::make_shared<Part>(graph_env_, rendezvous_.port(), rendezvous_.devices());
  FERRY_RETURN_IF_ERROR(part->Build(call.request().register_part()));
  std::make_shared<Registration>(*this, call, std::move(part))->Start();
  return absl::OkStatus();
}

absl::Status GraphService::Run(ServedCall& call) {
  FERRY_RETURN_IF_ERROR(rendezvous_.CheckServing());
  const auto& parts = parts_[call.caller_id()];
  const auto found = parts.find(call.request().run_part().id());
  if (found == parts.end()) {
    return absl::AbortedError(
        "it has restarted or joined anew since the callable was made; make another");
  }
  std::make_shared<PartRun>(found->second, call, call.request().run_part().step())->Start();
  return absl::OkStatus();
}

absl::Status GraphService::ReadConstant(ServedCall& call) {
  const auto found = constants_.find(KeyOf(call.request().read_constant(), DeviceId()));
  if (found == constants_.end()) {
    return absl::AbortedError("it has restarted or joined anew, and no longer has the value");
  }
  FERRY_ASSIGN_OR_RETURN(Payload bytes, PayloadOf(found->second, nullptr));
  call.OnEnd([value = found->second](const absl::Status&) {});  // Keeps the bytes alive.
  call.Answer("", std::move(bytes));
  return absl::OkStatus();
}

void GraphService::OnCallerLost(uint64_t member_id, bool departed) {
  for (const auto& [id, part] : parts_[member_id]) {
    for (PartRun* run : part->runs) run->OnCallerLost();
  }
  if (departed) parts_.erase(member_id);
}

}  // namespace tensorferry
