#include "control/master/master_server.h"

#include <algorithm>
#include <thread>

#include "base/mutex.h"
#include "base/resources.h"
#include "control/monitoring/monitoring.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {

class MasterServer::Impl {
 public:
  explicit Impl(const MasterSettings& settings)
      : tick_(std::min<Nanos>(settings.heartbeat_interval / 10, std::chrono::milliseconds(25))),
        core_(settings),
        server_(service_, settings.listen, settings.trust),
        monitoring_(server_, v1::MasterService::service_full_name(), [this](auto use) {
          const MutexLock lock(mutex_);
          use(core_.timeline());
        }) {}

  absl::Status Start() {
    MutexLock lock(mutex_);
    FERRY_RETURN_IF_ERROR(core_.Restore());
    lock.Unlock();
    return server_.Start([this] {
#define FERRY_SERVE(method) Serve(MethodOf(service_, &Service::Request##method));
      FERRY_MASTER_METHODS(FERRY_SERVE)
#undef FERRY_SERVE
      monitoring_.Serve();
      monitoring_.set_serving(true);
      return CatchExhaustion([this] { clock_thread_ = std::jthread([this] { RunClock(); }); });
    });
  }

  absl::StatusOr<int> ServeMetrics(const HostPort& address) {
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
    return monitoring_.ServeMetrics(address, metrics, {{"/targets", targets}});
  }

  void Stop() {
    monitoring_.Stop();
    MutexLock lock(mutex_);
    core_.Shutdown();
    wake_clock_.NotifyAll();
    lock.Unlock();
    server_.Stop();
  }

  const RpcServer& server() const { return server_; }

  absl::Status failure() {
    const MutexLock lock(mutex_);
    return core_.failure();
  }

 private:
  using Service = v1::MasterService::AsyncService;

  template <typename Request, typename Response>
  void Serve(const RpcMethod<Request, Response>& method) {
    const auto handle = [this](const Request& request, const RpcContext& rpc,
                               const Reply<Response>& reply) {
      const MutexLock lock(mutex_);
      const bool needed_dispatch = NeedsDispatch();
      core_.Handle(request, rpc, reply);
      if (!needed_dispatch && NeedsDispatch()) wake_clock_.NotifyOne();
    };
    if constexpr (std::is_same_v<Request, v1::HeartbeatRequest>) {
      server_.Serve(method, handle, [this](const Request& dropped) {
        const MutexLock lock(mutex_);
        core_.registry().OnHeartbeatDropped(dropped.caller());
      });
    } else {
      server_.Serve(method, handle);
    }
  }

  bool NeedsDispatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return core_.jobs() != nullptr && core_.jobs()->needs_dispatch();
  }

  void RunClock() {
    while (Tick()) DispatchJobsUntil(Now() + tick_);
    Stop();
  }

  bool Tick() {
    const MutexLock lock(mutex_);
    const Instant now = Now();
    return core_.Tick(now, server_.caught_up());
  }

  // Runs one round of dispatching, and another whenever a call needs one.
  void DispatchJobsUntil(Instant next_tick) {
    const auto stopping = [this]()
                              ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return core_.stopping(); };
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

  const Nanos tick_;
  Mutex mutex_;
  CondVar wake_clock_;
  MasterCore core_ ABSL_GUARDED_BY(mutex_);
  Instant rest_until_ ABSL_GUARDED_BY(mutex_);
  Service service_;
  RpcServer server_;
  Monitoring monitoring_;
  std::jthread clock_thread_;
};

MasterServer::MasterServer(const MasterSettings& settings)
    : impl_(std::make_unique<Impl>(settings)) {}

MasterServer::~MasterServer() { Stop(); }

absl::Status MasterServer::Start() { return impl_->Start(); }

absl::StatusOr<int> MasterServer::ServeMetrics(const HostPort& address) {
  return impl_->ServeMetrics(address);
}

void MasterServer::Stop() { impl_->Stop(); }

bool MasterServer::AwaitStop(absl::Duration timeout) const {
  return impl_->server().AwaitStop(timeout);
}

absl::Status MasterServer::failure() const { return impl_->failure(); }

const HostPort& MasterServer::address() const { return impl_->server().address(); }

}  // namespace tensorferry
