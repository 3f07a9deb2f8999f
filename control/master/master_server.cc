#include "control/master/master_server.h"

#include <algorithm>

#include "base/exhaustion.h"
#include "control/monitoring/monitoring.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {

struct MasterServer::Grpc {
  using Service = v1::MasterService::AsyncService;

  Grpc(const MasterSettings& settings, Profiler::WithTimeline with_timeline)
      : server(service, settings.listen, settings.trust),
        monitoring(server, v1::MasterService::service_full_name(), std::move(with_timeline)) {}

  Service service;
  RpcServer server;
  Monitoring monitoring;
};

MasterServer::MasterServer(const MasterSettings& settings)
    : tick_(std::min<Nanos>(settings.heartbeat_interval / 10, std::chrono::milliseconds(25))),
      core_(settings),
      grpc_(std::make_unique<Grpc>(settings, [this](absl::FunctionRef<void(Timeline&)> use) {
        const MutexLock lock(mutex_);
        use(core_.timeline());
      })) {}

MasterServer::~MasterServer() { Stop(); }

template <typename Request, typename Method>
void MasterServer::Serve(const Method& method) {
  const auto handle = [this](const Request& request, const RpcContext& rpc, const auto& reply) {
    const MutexLock lock(mutex_);
    const bool needed_dispatch = NeedsDispatch();
    core_.Handle(request, rpc, reply);
    if (!needed_dispatch && NeedsDispatch()) wake_clock_.NotifyOne();
  };
  if constexpr (std::is_same_v<Request, v1::HeartbeatRequest>) {
    grpc_->server.Serve(method, handle, [this](const Request& dropped) {
      const MutexLock lock(mutex_);
      core_.registry().OnHeartbeatDropped(dropped.caller());
    });
  } else {
    grpc_->server.Serve(method, handle);
  }
}

absl::Status MasterServer::Start() {
  MutexLock lock(mutex_);
  FERRY_RETURN_IF_ERROR(core_.Restore());
  lock.Unlock();
  return grpc_->server.Start([this] {
#define FERRY_SERVE(method) \
  Serve<v1::method##Request>(MethodOf(grpc_->service, &Grpc::Service::Request##method));
    FERRY_MASTER_METHODS(FERRY_SERVE)
#undef FERRY_SERVE
    grpc_->monitoring.Serve();
    grpc_->monitoring.set_serving(true);
    return CatchExhaustion([this] { clock_thread_ = std::jthread([this] { RunClock(); }); });
  });
}

absl::StatusOr<int> MasterServer::ServeMetrics(const HostPort& address) {
  const auto metrics = [this] {
    MutexLock lock(mutex_);
    const MetricsPage page = core_.Metrics();
    lock.Unlock();
    return page.ToText();
  };
  const auto targets = [this] {
    const MutexLock lock(mutex_);
    return HttpServer::Page{core_.MetricsTargets(), "application/json"};
  };
  return grpc_->monitoring.ServeMetrics(address, metrics, {{"/targets", targets}});
}

void MasterServer::Stop() {
  grpc_->monitoring.Stop();
  MutexLock lock(mutex_);
  core_.Shutdown();
  wake_clock_.NotifyAll();
  lock.Unlock();
  grpc_->server.Stop();
}

bool MasterServer::NeedsDispatch() {
  return core_.jobs() != nullptr && core_.jobs()->needs_dispatch();
}

void MasterServer::RunClock() {
  while (Tick()) DispatchJobsUntil(Now() + tick_);
  Stop();
}

bool MasterServer::Tick() {
  const MutexLock lock(mutex_);
  const Instant now = Now();
  return core_.Tick(now, grpc_->server.caught_up());
}

// Runs one round of dispatching, and another whenever a call needs one.
void MasterServer::DispatchJobsUntil(Instant next_tick) {
  const auto stopping = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return core_.stopping(); };
  const auto woken = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return core_.stopping() || NeedsDispatch();
  };
  const MutexLock lock(mutex_);
  do {
    if (wake_clock_.WaitUntil(mutex_, std::min(next_tick, rest_until_), stopping)) return;
    const Instant start = Now();
    if (start < rest_until_) return;
    if (JobService* jobs = core_.jobs()) jobs->Dispatch(start);
    // Resting as long as the round took leaves half of the time to calls, which share a flush.
    const Instant end = Now();
    rest_until_ = end + std::min<Nanos>(end - start, std::chrono::seconds(1));
  } while (Now() < next_tick && wake_clock_.WaitUntil(mutex_, next_tick, woken));
}

bool MasterServer::AwaitStop(absl::Duration timeout) const {
  return grpc_->server.AwaitStop(timeout);
}

const HostPort& MasterServer::address() const { return grpc_->server.address(); }

absl::Status MasterServer::failure() const {
  const MutexLock lock(mutex_);
  return core_.failure();
}

}  // namespace tensorferry
