#include "worker/worker_runtime.h"

#include "base/config/settings.h"
#include "base/exhaustion.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "control/rpc/grpc_start.h"
#include "devices/device_manager.h"
#include "graph/executor/graph_service.h"
#include "jobs/specs.h"
#include "worker/peer_unmapping.h"
#include "worker/worker_report.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxEagerLimit = 16 << 20;
constexpr size_t kMinReceiveBudget = 4 << 10;
constexpr Nanos kKernelStopTimeout = std::chrono::seconds(5);
// With fewer free descriptors, finding routes and transports would fail with misleading errors.
constexpr int kDescriptorsToStart = 32;
// The threads that every worker starts, and UCX's.
constexpr int kThreadsToStart = 8;

absl::Status CheckLimits(const WorkerOptions& options) {
  if (options.eager_limit > kMaxEagerLimit) {
    return Invalid("eager_limit must be at most ", FormatByteSize(kMaxEagerLimit));
  }
  if (options.receive_budget < kMinReceiveBudget) {
    return Invalid("receive_budget must be at least ", FormatByteSize(kMinReceiveBudget));
  }
  if (options.watchdog < absl::Milliseconds(500))
    return Invalid("the watchdog must be at least 500 ms");
  const RdmaOptions& rdma = options.rdma;
  for (const auto& [name, value, least, most] :
       {std::tuple("number of rails", std::optional(rdma.rails), 1, 4),
        std::tuple("GID index", rdma.gid_index, 0, 255),
        std::tuple("service level", rdma.service_level, 0, 15),
        std::tuple("traffic class", rdma.traffic_class, 0, 255)}) {
    if (value && (*value < least || *value > most))
      return Invalid("the RDMA ", name, " must be from ", least, " to ", most);
  }
  if (options.transport >= Transport::kLocal)
    return Invalid("the transport must be auto, rdma, shm or tcp");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<WorkerRuntime>> WorkerRuntime::Start(const WorkerOptions& options) {
  const WaitLimit wait_limit{After(options.timeout), options.cancel};
  FERRY_RETURN_IF_ERROR(CheckVariables(options));
  FERRY_ASSIGN_OR_RETURN(const WorkerName name, WorkerName::Parse(options.name));
  FERRY_RETURN_IF_ERROR(CheckLimits(options));
  FERRY_RETURN_IF_ERROR(StartGrpc());
  FERRY_RETURN_IF_ERROR(CheckRoomForDescriptors(kDescriptorsToStart));
  FERRY_RETURN_IF_ERROR(CheckRoomForThreads(kThreadsToStart));
  FERRY_ASSIGN_OR_RETURN(auto ops, OpRegistry::Load(options.ops, options.plugins));
  FERRY_ASSIGN_OR_RETURN(const Trust trust,
                         Trust::Load(options.credentials, Trust::Role::kServes, options.insecure));
  if (options.encrypt.value_or(false) && !trust.encrypts())
    return Invalid("encrypt needs a token (TENSORFERRY_TOKEN or --token-file) or TLS");
  FERRY_ASSIGN_OR_RETURN(const WorkerAddresses addresses,
                         ChooseAddresses(options, trust, wait_limit));
  FERRY_ASSIGN_OR_RETURN(DeviceManager devices, OpenDevices(name, options.gpu));
  devices.LoadKernels();
  auto engine = std::make_shared<ProgressEngine>();
  FERRY_ASSIGN_OR_RETURN(Transports transports,
                         Transports::Open(*engine, options.transport,
                                          {.interfaces = addresses.data_interfaces,
                                           .rdma = options.rdma,
                                           .devices = &devices,
                                           .ports = addresses.ports,
                                           .interfaces_named = !options.data_interface.empty(),
                                           .control_host = addresses.listen_host,
                                           .advertised_host = addresses.advertise.host,
                                           .control_encrypted = trust.encrypts(),
                                           .encrypt = options.encrypt,
                                           .required = options.transport != Transport::kAuto}));
  std::shared_ptr<WorkerRuntime> runtime(
      new WorkerRuntime(options, trust, std::move(devices), addresses, std::move(engine),
                        std::move(transports), std::move(ops)),
      [](WorkerRuntime* unused) {  // A forked child has none of the threads to join.
        if (!unused->fork_guard_.forked()) delete unused;
      });
  FERRY_RETURN_IF_ERROR(runtime->Serve(addresses, options, trust, wait_limit));
  return runtime;
}

WorkerRuntime::WorkerRuntime(const WorkerOptions& options, const Trust& trust,
                             DeviceManager devices, const WorkerAddresses& addresses,
                             std::shared_ptr<ProgressEngine> engine, Transports transports,
                             std::shared_ptr<const OpRegistry> ops)
    : timeout_(options.timeout),
      allocation_limit_(options.allocation_limit),
      devices_(std::move(devices)),
      ops_(std::move(ops)),
      engine_(std::move(engine)),
      links_(*engine_, std::move(transports),
             {.eager_limit = options.eager_limit,
              .receive_budget = options.receive_budget,
              .allow_staging = options.gpu.allow_staging}),
      rendezvous_(*engine_, links_),
      sessions_(engine_, rendezvous_, devices_),
      server_(addresses.listen, trust,
              [this](auto use) {
                const ProgressEngine::Lock lock(*engine_);
                use(engine_->timeline());
              }),
      master_(addresses.master, trust),
      graceful_stop_(devices_.worker().ToString(), options.shutdown, stopping_.get_token(),
                     {std::bind_front(&WorkerRuntime::Drain, this), [this] { Stop(); }}) {
  self_.set_name(devices_.worker().ToString());
  self_.set_incarnation(RandomId());
  for (DeviceId id : devices_.ids()) self_.add_devices(ToString(id));
}

absl::Status WorkerRuntime::Serve(const WorkerAddresses& addresses, const WorkerOptions& options,
                                  const Trust& trust, const WaitLimit& wait_limit) {
  FERRY_ASSIGN_OR_RETURN(DataDirs data_dirs, DataDirs::From(options.data_dirs));
  const Nanos watchdog = After(options.watchdog, Instant()).time_since_epoch();
  FERRY_RETURN_IF_ERROR(graceful_stop_.Start());
  FERRY_RETURN_IF_ERROR(server_.Start({std::bind_front(&LinkManager::Accept, &links_),
                                       std::bind_front(&WorkerRuntime::Describe, this)}));
  self_.set_address(addresses.Advertised(server_.address().port));
  heartbeat_.emplace(master_, self_, key_, static_cast<Listener&>(*this), watchdog);
  session_client_.emplace(SessionClient::Env{fork_guard_, *engine_, rendezvous_, sessions_, master_,
                                             *heartbeat_, name(), timeout_, stopping()});
  if (addresses.metrics) {
    FERRY_ASSIGN_OR_RETURN(const int port, server_.ServeMetrics(*addresses.metrics, [this] {
      return DescribeMetrics();
    }));
    metrics_address_ = addresses.AdvertisedMetrics(port);
  }
  heartbeat_->Advertise(ops_->Signatures(), metrics_address_);
  {
    const ProgressEngine::Lock lock(*engine_);
    engine_->meters().counts_transfers = addresses.metrics.has_value();
    rendezvous_.set_on_channel_waiting(std::bind_front(&HeartbeatClient::Follow, &*heartbeat_));
    sessions_.set_on_deleted(std::bind_front(&DirectoryClient::Forget, &directory()));
    sessions_.set_make_graphs([this](Rendezvous& rendezvous) REQUIRES_ENGINE {
      return std::make_unique<GraphService>(
          GraphEnv{engine_, ops_, kernel_threads_, allocation_limit_}, rendezvous);
    });
    links_.Start({self_.name(), self_.incarnation(), self_.address()},
                 std::bind_front(LinkSecret, key_),
                 std::bind_front(&WorkerServer::DialLink, &server_), rendezvous_);
  }
  const MutexLock lock(stop_mutex_);  // The first heartbeat may already tell it to stop.
  if (options.run_tasks.value_or(ops_->HasSourcesOrSinks())) {
    task_runner_.emplace(*this, ops_, std::move(data_dirs), trust.admits_anyone());
  }
  FERRY_RETURN_IF_ERROR(heartbeat_->Start(wait_limit));
  if (task_runner_) FERRY_RETURN_IF_ERROR(task_runner_->Start());
  server_.set_serving(true);
  return absl::OkStatus();
}

absl::StatusOr<JobSession> WorkerRuntime::JoinJob(const v1::Job& job, const WaitLimit& wait_limit) {
  const JoinOptions options{.timeout = TimeUntil(wait_limit.deadline),
                            .create = {.lease = absl::Seconds(1)},
                            .cancel = wait_limit.cancel};
  FERRY_ASSIGN_OR_RETURN(const auto hold, session_client_->Join(SessionNameOf(job), options));
  return JobSession{hold.handle, hold.port};
}

void WorkerRuntime::UnmapInPeers(const std::vector<MutableBytes>& extents) {
  if (extents.empty()) return;
  const auto unmapping = std::make_shared<PeerUnmapping>(engine_);
  {
    const ProgressEngine::Lock lock(*engine_);
    unmapping->Begin(links_, extents);
  }
  unmapping->Wait(absl::InfiniteDuration()).IgnoreError();
}

void WorkerRuntime::Shutdown() {
  server_.set_serving(false);
  heartbeat_->TurnLameDuck();
  if (task_runner_) task_runner_->Retire();
  graceful_stop_.Begin();
}

void WorkerRuntime::OnDismissed(const absl::Status& failure) { graceful_stop_.Proceed(failure); }

void WorkerRuntime::Drain(const WaitLimit& wait_limit) {
  if (task_runner_) task_runner_->Retire();
  {
    const MutexLock lock(stop_mutex_);  // Stop must not overtake the consumers' last reports.
    draining_.request_stop();
  }
  server_.set_serving(false);
  size_t unfinished = 0;
  do {
    const ProgressEngine::Lock lock(*engine_);
    rendezvous_.BeginDraining();
    unfinished = rendezvous_.CountUnfinished();
  } while (unfinished > 0 && wait_limit.Pause(std::chrono::milliseconds(2)));
  if (unfinished == 0 || wait_limit.cancel.stop_requested()) return;
  Log(LogLevel::kWarning, name(), " cancels the transfers that outlasted its drain: ", unfinished);
}

void WorkerRuntime::Stop() {
  const MutexLock stop_lock(stop_mutex_);
  if (!stopping_.request_stop()) return;
  const absl::Status cause = failure();
  draining_.request_stop();
  if (task_runner_) task_runner_->Stop();
  if (session_client_) {
    session_client_->EndAll(
        {cause.ok() ? SessionClient::Stopped() : absl::CancelledError(cause.message()),
         Error(absl::StatusCode::kUnavailable, name(), " has stopped")});
  }
  links_.Shutdown();
  fetch_threads_->Stop(kNever);
  delta_threads_->Stop(kNever);
  server_.StopMonitoring();  // While a profiler can still find this worker.
  if (heartbeat_) heartbeat_->Stop();
  const Instant deadline = Now() + kKernelStopTimeout;
  const int tasks = task_runner_ ? task_runner_->AwaitOps(deadline) : 0;
  if (const int running = tasks + kernel_threads_->Stop(deadline)) {
    Log(LogLevel::kWarning, name(), " stops with ops that have not returned: ", running);
  }
  server_.Stop();
  engine_->Stop();
}

void WorkerRuntime::OnRegistered(Nanos heartbeat_timeout) {
  const ProgressEngine::Lock lock(*engine_);
  links_.set_peer_timeout(heartbeat_timeout);
}

void WorkerRuntime::OnTraced(uint64_t trace_id) {
  const ProgressEngine::Lock lock(*engine_);
  engine_->timeline().Start(trace_id, Now());
}

absl::Status WorkerRuntime::OnSessionUpdate(const v1::MemberNews& news) {
  return session_client_->ApplyUpdate(news);
}

void WorkerRuntime::OnReset(const v1::ResourceReset& reset) {
  const ProgressEngine::Lock lock(*engine_);
  sessions_.ClearContainers(reset);
}

void WorkerRuntime::OnForgotten(const absl::Status& reason) {
  session_client_->EndAll({reason, WithContext(name(), reason)});
}

v1::DescribeWorkerResponse WorkerRuntime::Describe() {
  const ProgressEngine::Lock lock(*engine_);
  return DescribeWorker(name(), sessions_, links_);
}

std::string WorkerRuntime::DescribeMetrics() {
  const uint64_t missed = heartbeat_->CountMissedHeartbeats();
  const MetricsPage page = [&] {
    const ProgressEngine::Lock lock(*engine_);
    return WorkerMetrics(name(), sessions_, links_, engine_->meters(), missed);
  }();
  return page.ToText();
}

}  // namespace tensorferry
