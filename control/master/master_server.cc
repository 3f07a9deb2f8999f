#include "control/master/master_server.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "absl/strings/strip.h"

#include "base/exhaustion.h"
#include "base/log.h"
#include "control/directory/directory.h"
#include "control/master/master_metrics.h"
#include "control/master/port_probes.h"
#include "control/master/request_log.h"
#include "control/master/shutdown_coordinator.h"
#include "control/monitoring/monitoring.h"
#include "control/rpc/rpc_server.h"
#include "control/sessions/barriers.h"
#include "control/sessions/session_admin.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {
namespace {

bool ChoosesWorkers(const v1::JoinSessionRequest& join) { return !join.config().filters().empty(); }
bool ChoosesWorkers(const google::protobuf::MessageLite& /*other*/) { return true; }

// The others come all the time, whatever the cluster does.
template <typename Request>
constexpr bool IsWorthTracing(const Request& /*request*/) {
  return !std::is_same_v<Request, v1::HeartbeatRequest> &&
         !std::is_same_v<Request, v1::RenewSessionsRequest> &&
         !std::is_same_v<Request, v1::PullTasksRequest> &&
         !std::is_same_v<Request, v1::DescribeClusterRequest>;
}

absl::Status MasterRestarting() {
  return absl::DeadlineExceededError("the master has just restarted, and waits for its workers");
}

}  // namespace

class MasterServer::Impl {
 public:
  explicit Impl(const MasterSettings& settings)
      : settings_(settings),
        registry_(settings.heartbeat_interval, settings.heartbeat_misses),
        graphs_(registry_, table_, settings.graph_rules),
        admin_(registry_, table_, graphs_, settings.session_lease, settings.max_sessions),
        jobs_(settings.make_jobs ? settings.make_jobs(registry_) : nullptr),
        server_(service_, settings.listen, settings.trust),
        monitoring_(server_, v1::MasterService::service_full_name(), [this](auto use) {
          const std::lock_guard lock(mutex_);
          use(timeline_);
        }) {}

  absl::Status Start() {
    FERRY_RETURN_IF_ERROR(Restore());
    return server_.Start([this] {
      ServeWorkers();
      ServeSessions();
      ServeDirectory();
      ServeGraphs();
      if (jobs_) ServeJobs();
      ServeShutdowns();
      monitoring_.Serve();
      monitoring_.set_serving(true);
      return CatchExhaustion([this] { ticker_ = std::jthread([this] { RunClock(); }); });
    });
  }

  absl::StatusOr<int> ServeMetrics(const HostPort& address) {
    const auto metrics = [this] {
      std::unique_lock lock(mutex_);
      const MetricsPage page = MasterMetrics(registry_, table_, jobs_.get());
      lock.unlock();
      return page.ToText();
    };
    const auto targets = [this] {
      const std::lock_guard lock(mutex_);
      return HttpServer::Page{ListMetricsTargets(registry_), "application/json"};
    };
    return monitoring_.ServeMetrics(address, metrics, {{"/targets", targets}});
  }

  void Stop() {
    monitoring_.Stop();
    {
      const std::lock_guard lock(mutex_);
      stopping_.request_stop();
      RunUnsettledCalls(kNever);
      barriers_.Shutdown();
      directory_.Shutdown();
      shutdown_.Shutdown();
      admin_.Shutdown();
      if (jobs_) jobs_->Shutdown();
      registry_.Shutdown();
      table_.Shutdown();
    }
    server_.Stop();
  }

  const RpcServer& server() const { return server_; }

  absl::Status failure() {
    const std::lock_guard lock(mutex_);
    return reason_to_stop_.value_or(absl::OkStatus());
  }

 private:
  using Service = v1::MasterService::AsyncService;

  absl::Status Restore() {
    const std::lock_guard lock(mutex_);
    if (std::exchange(restored_, true) || stopping_.stop_requested()) return absl::OkStatus();
    Transaction stored;
    std::unique_ptr<Journal> journal;
    if (!settings_.state_dir.empty()) {
      FERRY_ASSIGN_OR_RETURN(journal, Journal::Open(settings_.state_dir, stored));
      Log(LogLevel::kInfo, "sessions in ", Quoted(settings_.state_dir), ": ",
          stored.changes.size());
    }
    last_tick_ = last_call_ = Now();
    if (journal && !journal->is_new()) settled_at_ = last_tick_ + kReconnectTime;
    if (jobs_) FERRY_RETURN_IF_ERROR(jobs_->Restore(journal.get(), stored.records, last_tick_));
    table_.Restore(std::move(journal), stored, last_tick_);
    for (const v1::StoredRequest& receipt : stored.requests) requests_.Restore(receipt);
    return absl::OkStatus();
  }

  template <typename Listen, typename Handler, typename... OnDropped>
  void Serve(Listen listen, Handler handler, OnDropped... on_dropped) {
    ServeMethod(MethodOf(service_, listen), handler, on_dropped...);
  }

  template <typename Method, typename Handler, typename... OnDropped>
  void ServeMethod(const Method& method, Handler handler, OnDropped... on_dropped) {
    // NOLINTNEXTLINE(performance-unnecessary-value-param): some requests change `times`.
    const auto serve = [this, handler]<typename Response>(const auto& request, CallTimes times,
                                                          const Reply<Response>& send) {
      const std::lock_guard lock(mutex_);
      if (stopping_.stop_requested()) return send(MasterStopping());
      last_call_ = times.now;
      // What fails only because this master stops may succeed with the next.
      Reply<Response> reply = [this, send](absl::StatusOr<Response> response) {
        if (!response.ok() && stopping_.stop_requested()) response = MasterStopping();
        send(std::move(response));
      };
      if (timeline_.on() && IsWorthTracing(request)) reply = Traced(request, times.now, reply);
      if constexpr (requires { request.step_reports(); }) {
        table_.HearSteps(request.caller(), request.step_reports());
      }
      if constexpr (requires { request.request_id(); }) {
        reply = requests_.Admit(request, reply);
        times.dropped = {};  // The same request may be waiting on a new connection.
      }
      if (reply) handler(request, times, reply);
    };
    server_.Serve(method, serve, on_dropped...);
  }

  template <typename Request, typename Response>
  Reply<Response> Traced(const Request& request, Instant begin, const Reply<Response>& reply) {
    std::string caller;
    if constexpr (requires { request.caller().incarnation(); }) {
      const WorkerRegistry::Entry* entry = registry_.Find(request.caller().incarnation());
      if (entry != nullptr) caller = entry->worker.name();
    }
    return [=, this](absl::StatusOr<Response> response) {
      if (timeline_.on()) {
        timeline_.Add({.begin = begin,
                       .end = Now(),
                       .activity = Activity::kRpc,
                       .code = Event::CodeOf(response.status())},
                      Std(absl::StripSuffix(Request::descriptor()->name(), "Request")), "", caller);
      }
      reply(std::move(response));
    };
  }

  // For a call that chooses among the workers, which a restarted master has yet to hear from.
  template <typename Method, typename Part>
  auto OnceSettled(Method method, Part& part) {
    return [this, method, &part](const auto& request, const CallTimes& times, const auto& reply) {
      if (times.now >= settled_at_ || !ChoosesWorkers(request)) {
        return (part.*method)(request, times, reply);
      }
      unsettled_calls_.emplace_back([=, &part](Instant now) {
        if (now >= times.deadline) return reply(MasterRestarting());
        (part.*method)(request, times, reply);
      });
    };
  }

  void RunUnsettledCalls(Instant now) {
    for (const auto& call : std::exchange(unsettled_calls_, {})) call(now);
  }

  void ServeWorkers() {
    Serve(&Service::RequestRegister,
          [this](const auto& request, const CallTimes& times, const auto& reply) {
            registry_.Register(request, times,
                               [this, reply](absl::StatusOr<v1::RegisterResponse> response) {
                                 if (response.ok())
                                   response->set_trace_id(timeline_.trace_id(Now()));
                                 reply(std::move(response));
                               });
          });
    Serve(&Service::RequestUnregister,
          [this](const auto& request, const CallTimes&, const auto& reply) {
            registry_.Unregister(request.caller());
            reply(v1::UnregisterResponse());
          });
    Serve(
        &Service::RequestHeartbeat,
        [this](const auto& request, const CallTimes& times, const auto& reply) {
          if (registry_.Find(request.caller()).ok()) table_.Hear(request);
          directory_.Hear(request);
          registry_.Heartbeat(request, times, reply);
        },
        [this](const v1::HeartbeatRequest& request) {
          const std::lock_guard lock(mutex_);
          registry_.OnHeartbeatDropped(request.caller());
        });
  }

  void ServeSessions() {
    Serve(&Service::RequestJoinSession, OnceSettled(&SessionAdmin::Join, admin_));
    Serve(&Service::RequestLeaveSession, std::bind_front(&SessionAdmin::Leave, &admin_));
    Serve(&Service::RequestCreateSession, OnceSettled(&SessionAdmin::Create, admin_));
    Serve(&Service::RequestExtendSession, OnceSettled(&SessionAdmin::Extend, admin_));
    Serve(&Service::RequestCloseSession, std::bind_front(&SessionAdmin::Close, &admin_));
    Serve(&Service::RequestReset, OnceSettled(&SessionAdmin::Reset, admin_));
    Serve(&Service::RequestBarrier, std::bind_front(&Barriers::Arrive, &barriers_));
    Serve(&Service::RequestLeaveBarrier,
          [this](const auto& request, const CallTimes&, const auto& reply) {
            // It may have overtaken the arrival.
            const Reply<v1::BarrierResponse> unheard = [](const auto&) {};
            if (const auto arrival = requests_.Admit(request.arrival(), unheard))
              arrival(CallerGone());
            barriers_.Withdraw(request.arrival());
            reply(v1::LeaveBarrierResponse());
          });
    Serve(&Service::RequestRenewSessions,
          [this](const auto& request, const CallTimes& times, const auto& reply) {
            reply(table_.Renew(request, times.now));
          });
    Serve(&Service::RequestListDevices,
          [this](const auto& request, const CallTimes&, const auto& reply) {
            reply(admin_.ListDevices(request));
          });
    Serve(&Service::RequestDescribeCluster,
          [this](const auto& request, const CallTimes& times, const auto& reply) {
            v1::DescribeClusterResponse response = admin_.Describe(request.only_workers());
            if (request.only_workers()) return reply(std::move(response));
            WaitList waits;
            barriers_.AddWaits(waits);
            directory_.AddWaits(waits);
            *response.mutable_waits() = waits.ToProto(times.now);
            reply(std::move(response));
          });
  }

  void ServeDirectory() {
    Serve(&Service::RequestAdvertise, OnceSettled(&Directory::Advertise, directory_));
    Serve(&Service::RequestFindVersion, OnceSettled(&Directory::FindVersion, directory_));
    Serve(&Service::RequestAwaitFetched, std::bind_front(&Directory::AwaitFetched, &directory_));
  }

  void ServeGraphs() {
    Serve(&Service::RequestPlanStep, OnceSettled(&GraphPlanner::PlanStep, graphs_));
    Serve(&Service::RequestListOps, std::bind_front(&GraphPlanner::ListOps, &graphs_));
  }

  // Workers guard their files by it.
  template <typename Response>
  Reply<Response> WithOpenness(const Reply<Response>& reply) const {
    if constexpr (std::is_same_v<Response, v1::PullTasksResponse>) {
      return [reply, open = settings_.trust.admits_anyone()](absl::StatusOr<Response> response) {
        if (response.ok()) response->set_master_admits_anyone(open);
        reply(std::move(response));
      };
    } else {
      return reply;
    }
  }

  void ServeJobs() {
    const auto handler = [this](const auto& request, const CallTimes& times, const auto& reply) {
      if constexpr (requires { jobs_->Answer(request); }) {
        reply(jobs_->Answer(request));
      } else {
        jobs_->Serve(request, times, WithOpenness(reply));
      }
      if (jobs_->has_news()) job_news_.notify_one();
    };
#define FERRY_SERVE(method) Serve(&Service::Request##method, handler);
    FERRY_PROMPT_JOB_METHODS(FERRY_SERVE)
    FERRY_WAITING_JOB_METHODS(FERRY_SERVE)
#undef FERRY_SERVE
  }

  void ServeShutdowns() {
    Serve(&Service::RequestAwaitLameDucks,
          [this](const auto&, const CallTimes& times, const auto& reply) {
            shutdown_.AwaitLameDucks(times, reply);
          });
    Serve(&Service::RequestShutdownWorkers,
          OnceSettled(&ShutdownCoordinator::ShutdownWorkers, shutdown_));
    Serve(&Service::RequestShutdownMaster,
          [this](const auto&, const CallTimes& times, const auto& reply) {
            if (absl::Status status = CheckMayShutDown(times); !status.ok()) return reply(status);
            reason_to_stop_ = absl::OkStatus();
            reply(v1::ShutdownMasterResponse());
          });
  }

  void RunClock() {
    const Nanos tick =
        std::min<Nanos>(settings_.heartbeat_interval / 10, std::chrono::milliseconds(25));
    while (Tick()) DispatchUntil(Now() + tick);
    Stop();
  }

  void DispatchUntil(Instant next_tick) {
    const std::stop_token stop = stopping_.get_token();
    if (!jobs_) return void(WaitLimit{.cancel = stop}.Pause(next_tick - Now()));
    std::unique_lock lock(mutex_);
    do {
      job_news_.wait_until(lock, stop, std::min(next_tick, rest_until_), [] { return false; });
      const Instant start = Now();
      if (stop.stop_requested() || start < rest_until_) return;
      jobs_->Dispatch(start);
      // Resting as long leaves half of the time to the calls, which then share the next flush.
      const Instant end = Now();
      rest_until_ = end + std::min<Nanos>(end - start, std::chrono::seconds(1));
    } while (Now() < next_tick &&
             job_news_.wait_until(lock, stop, next_tick, [this] { return jobs_->has_news(); }));
  }

  // Whether to go on.
  bool Tick() {
    const std::lock_guard lock(mutex_);
    if (stopping_.stop_requested() || reason_to_stop_) return false;
    const Instant now = Now();
    table_.Tick(now);
    registry_.Tick(now, server_.caught_up());
    probes_.Tick(now);
    if (now >= settled_at_) RunUnsettledCalls(now);
    admin_.Tick(now);
    barriers_.Tick(now);
    directory_.Tick(now);
    shutdown_.Tick(now);
    // While the master itself was stopped, nobody could call it.
    if (now - std::exchange(last_tick_, now) > settings_.watchdog / 4) last_call_ = now;
    if (now - last_call_ < settings_.watchdog) return true;
    reason_to_stop_ = Error(absl::StatusCode::kDeadlineExceeded,
                            "the watchdog stopped the master: nobody called it for ",
                            ToString(settings_.watchdog));
    Log(LogLevel::kWarning, reason_to_stop_->message());
    return false;
  }

  const MasterSettings settings_;

  std::mutex mutex_;  // Guards all up to the service.
  std::stop_source stopping_;
  std::optional<absl::Status> reason_to_stop_;
  bool restored_ = false;
  Instant last_call_;
  Instant last_tick_;
  Instant settled_at_;
  std::vector<std::function<void(Instant)>> unsettled_calls_;
  Timeline timeline_;
  RequestLog requests_;
  WorkerRegistry registry_;
  PortProbes probes_{registry_};
  SessionTable table_{registry_};
  GraphPlanner graphs_;
  SessionAdmin admin_;
  Barriers barriers_{table_};
  Directory directory_{table_};
  ShutdownCoordinator shutdown_{registry_};
  const std::unique_ptr<JobService> jobs_;
  std::condition_variable_any job_news_;
  Instant rest_until_;

  Service service_;
  RpcServer server_;
  Monitoring monitoring_;
  std::jthread ticker_;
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
