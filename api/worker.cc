#include "tensorferry/worker.h"

#include <atomic>
#include <cstdlib>
#include <thread>

#include "api/session_impl.h"
#include "base/exhaustion.h"
#include "base/status.h"
#include "base/text.h"
#include "devices/host/mapped_memory.h"
#include "devices/locator.h"
#include "tensor/dtype.h"
#include "worker/worker_runtime.h"

namespace tensorferry {
namespace {

// Stop waits for the callback thread, so a callback has another thread stop its worker. That thread
// may be the last to hold the worker, so exit waits for it before UCX is unloaded.
void StopOnAnotherThread(const std::shared_ptr<WorkerRuntime>& runtime) {
  static std::atomic<int> stopping = 0;
  static const ForkGuard guard;
  [[maybe_unused]] static const int awaited_at_exit = std::atexit([] {
    const WaitLimit wait_limit{Now() + std::chrono::seconds(10)};
    while (!guard.forked() && stopping > 0 && wait_limit.Pause(std::chrono::milliseconds(1))) {
    }
  });
  ++stopping;
  const absl::Status started = CatchExhaustion([&] {
    std::thread([held = runtime]() mutable {
      held->Stop();
      held = nullptr;
      --stopping;
    }).detach();
  });
  if (started.ok()) return;
  --stopping;
  // The worker's own thread can stop it but not destroy it, so the stopped worker is leaked.
  runtime->StopSoon();
  std::ignore = new (std::nothrow) std::shared_ptr<WorkerRuntime>(runtime);
}

}  // namespace

absl::StatusOr<Worker> Worker::Start(const WorkerOptions& options) {
  absl::StatusOr<std::shared_ptr<WorkerRuntime>> runtime;
  const absl::Status had_room = CatchExhaustion([&] { runtime = WorkerRuntime::Start(options); });
  if (!had_room.ok()) runtime = had_room;
  if (runtime.ok()) return Worker(*std::move(runtime));
  return WithContext(absl::StrCat("cannot start the worker ", Quoted(options.name)),
                     runtime.status());
}

Worker::Worker(std::shared_ptr<WorkerRuntime> runtime) : runtime_(std::move(runtime)) {}

Worker::Worker(Worker&&) noexcept = default;

Worker& Worker::operator=(Worker&& other) noexcept {
  Worker old(std::move(other));
  std::swap(runtime_, old.runtime_);
  return *this;
}

Worker::~Worker() { Stop(); }

const std::string& Worker::name() const { return runtime_->name(); }

const std::string& Worker::address() const { return runtime_->address(); }

const std::string& Worker::metrics_address() const { return runtime_->metrics_address(); }

absl::StatusOr<Session> Worker::Join(std::string_view session, const JoinOptions& options) {
  const std::string name(session);
  if (!runtime_->fork_guard().forked()) runtime_->devices().LoadKernels();
  const absl::StatusOr<SessionClient::Hold> hold = runtime_->session_client().Join(name, options);
  if (hold.ok()) return Session(std::make_unique<Session::Impl>(runtime_, *hold, name));
  return WithContext(absl::StrCat(runtime_->name(), " cannot join the session ", Quoted(name)),
                     hold.status());
}

absl::StatusOr<Tensor> Worker::Empty(DType dtype, const Dims& shape) {
  FERRY_RETURN_IF_ERROR(runtime_->fork_guard().Check());
  if (SizeOf(dtype) == 0) return Invalid("unknown dtype ", static_cast<int>(dtype));
  FERRY_ASSIGN_OR_RETURN(const uint64_t size, CheckedByteSize(SizeOf(dtype), shape));
  absl::StatusOr<MemoryOwner> memory = AllocateMapped(size);
  if (!memory.ok())
    return WithContext(DescribeTensor(dtype, shape) + " does not fit", memory.status());
  TensorView view(memory->get(), dtype, shape);
  return Tensor(std::move(view), *std::move(memory));
}

absl::StatusOr<RegisteredMemory> Worker::Register(const TensorView& tensor) {
  FERRY_RETURN_IF_ERROR(runtime_->fork_guard().Check());
  FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, StridedBytes::From(tensor, Access::kRead));
  FERRY_ASSIGN_OR_RETURN(Gpu * gpu, Locator(runtime_->devices()).Locate(tensor.device, bytes));
  if (bytes.size() == 0) return RegisteredMemory();
  FERRY_ASSIGN_OR_RETURN(MemoryRegistration registration,
                         runtime_->transports().Register(bytes.Extent(), gpu));
  return RegisteredMemory(std::make_shared<MemoryRegistration>(std::move(registration)));
}

void Worker::Shutdown() {
  if (!runtime_->fork_guard().forked()) runtime_->Shutdown();
}

void Worker::Stop() {
  if (runtime_ == nullptr || runtime_->fork_guard().forked()) return;
  ProgressEngine::InCallback() ? StopOnAnotherThread(runtime_) : runtime_->Stop();
}

bool Worker::AwaitStop(absl::Duration timeout) const {
  return runtime_->fork_guard().forked() || runtime_->AwaitStop(timeout);
}

absl::Status Worker::failure() const {
  return runtime_->fork_guard().forked() ? absl::OkStatus() : runtime_->failure();
}

}  // namespace tensorferry
