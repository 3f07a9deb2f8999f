#include "control/master/master_core.h"

#include "absl/strings/strip.h"

#include "base/log.h"

namespace tensorferry {
namespace {

template <typename T, typename... Types>
constexpr bool kIsOneOf = (std::is_same_v<T, Types> || ...);

// These calls come all the time, whatever the cluster does, and are left out of traces.
template <typename Request>
constexpr bool kIsPeriodic = kIsOneOf<Request, v1::HeartbeatRequest, v1::RenewSessionsRequest,
                                      v1::PullTasksRequest, v1::DescribeClusterRequest>;

// Whether the answer depends on workers that a restarted master may not have heard from yet.
bool NeedsAllWorkers(const v1::JoinSessionRequest& join) {
  return !join.config().filters().empty();
}
template <typename Request>
bool NeedsAllWorkers(const Request& /*request*/) {
  return kIsOneOf<Request, v1::CreateSessionRequest, v1::ExtendSessionRequest, v1::ResetRequest,
                  v1::AdvertiseRequest, v1::FindVersionRequest, v1::PlanStepRequest,
                  v1::ShutdownWorkersRequest>;
}

}  // namespace

MasterCore::MasterCore(const MasterSettings& settings)
    : settings_(settings),
      registry_(settings.heartbeat_interval, settings.heartbeat_misses),
      graphs_(registry_, table_, settings.graph_rules),
      admin_(registry_, table_, graphs_, settings.session_lease, settings.max_sessions),
      jobs_(settings.make_jobs ? settings.make_jobs(registry_) : nullptr) {}

absl::Status MasterCore::Restore() {
  if (std::exchange(restored_, true) || stopping_) return absl::OkStatus();
  Transaction stored;
  std::unique_ptr<Journal> journal;
  if (!settings_.state_dir.empty()) {
    FERRY_ASSIGN_OR_RETURN(journal, Journal::Open(settings_.state_dir, stored));
    Log(LogLevel::kInfo, "sessions in ", Quoted(settings_.state_dir), ": ", stored.changes.size());
  }
  last_tick_ = last_call_ = Now();
  if (journal && !journal->is_new()) workers_back_at_ = last_tick_ + kReconnectTime;
  if (jobs_) FERRY_RETURN_IF_ERROR(jobs_->Restore(journal.get(), stored.records, last_tick_));
  table_.Restore(std::move(journal), stored, last_tick_);
  for (const v1::StoredRequest& receipt : stored.requests) requests_.Restore(receipt);
  return absl::OkStatus();
}

bool MasterCore::Tick(Instant now, Instant caught_up) {
  if (stopping_ || reason_to_stop_) return false;
  table_.Tick(now);
  registry_.Tick(now, caught_up);
  probes_.Tick(now);
  if (now >= workers_back_at_) RunDeferredCalls(now);
  admin_.Tick(now);
  barriers_.Tick(now);
  directory_.Tick(now);
  shutdown_.Tick(now);
  // A long gap means that the master itself was suspended, and so nobody could call it.
  if (now - std::exchange(last_tick_, now) > settings_.watchdog / 4) last_call_ = now;
  if (now - last_call_ < settings_.watchdog) return true;
  reason_to_stop_ = absl::DeadlineExceededError(
      "the watchdog stopped the master: nobody called it for " + ToString(settings_.watchdog));
  Log(LogLevel::kWarning, reason_to_stop_->message());
  return false;
}

void MasterCore::Shutdown() {
  stopping_ = true;
  RunDeferredCalls(kNever);
  barriers_.Shutdown();
  directory_.Shutdown();
  shutdown_.Shutdown();
  admin_.Shutdown();
  if (jobs_) jobs_->Shutdown();
  registry_.Shutdown();
  table_.Shutdown();
}

void MasterCore::RunDeferredCalls(Instant now) {
  for (const auto& call : std::exchange(deferred_calls_, {})) call(now);
}

// The route of each method. Those without one of their own belong to the job service.
template <typename Request, typename Response>
void MasterCore::Route(const Request& request, const RpcContext& rpc,
                       const Reply<Response>& reply) {
  if (!jobs_) return reply(absl::UnimplementedError("this master runs no jobs"));
  if constexpr (std::is_same_v<Request, v1::PullTasksRequest>) {
    // Workers confine their tasks' files if anyone may have submitted them.
    jobs_->Serve(request, rpc, [this, reply](absl::StatusOr<Response> response) {
      if (response.ok()) response->set_master_admits_anyone(settings_.trust.admits_anyone());
      reply(std::move(response));
    });
  } else if constexpr (requires { jobs_->Answer(request); }) {
    reply(jobs_->Answer(request));
  } else {
    jobs_->Serve(request, rpc, reply);
  }
}

#define FERRY_ROUTE(method)                                                   \
  template <>                                                                 \
  void MasterCore::Route([[maybe_unused]] const v1::method##Request& request, \
                         [[maybe_unused]] const RpcContext& rpc,              \
                         const Reply<v1::method##Response>& reply)

FERRY_ROUTE(JoinSession) { admin_.Join(request, rpc, reply); }
FERRY_ROUTE(LeaveSession) { admin_.Leave(request, rpc, reply); }
FERRY_ROUTE(CreateSession) { admin_.Create(request, rpc, reply); }
FERRY_ROUTE(ExtendSession) { admin_.Extend(request, rpc, reply); }
FERRY_ROUTE(CloseSession) { admin_.Close(request, rpc, reply); }
FERRY_ROUTE(Reset) { admin_.Reset(request, rpc, reply); }
FERRY_ROUTE(ListDevices) { reply(admin_.ListDevices(request)); }
FERRY_ROUTE(RenewSessions) { reply(table_.Renew(request, rpc.now)); }
FERRY_ROUTE(Barrier) { barriers_.Arrive(request, rpc, reply); }
FERRY_ROUTE(Advertise) { reply(directory_.Advertise(request)); }
FERRY_ROUTE(FindVersion) { directory_.FindVersion(request, rpc, reply); }
FERRY_ROUTE(AwaitFetched) { directory_.AwaitFetched(request, rpc, reply); }
FERRY_ROUTE(PlanStep) { reply(graphs_.PlanStep(request)); }
FERRY_ROUTE(ListOps) { reply(graphs_.ListOps(request)); }
FERRY_ROUTE(AwaitLameDucks) { shutdown_.AwaitLameDucks(rpc, reply); }
FERRY_ROUTE(ShutdownWorkers) { shutdown_.ShutdownWorkers(request, rpc, reply); }

FERRY_ROUTE(Register) {
  registry_.Register(request, rpc, [this, reply](absl::StatusOr<v1::RegisterResponse> response) {
    if (response.ok()) response->set_trace_id(timeline_.trace_id(Now()));
    reply(std::move(response));
  });
}

FERRY_ROUTE(Unregister) {
  registry_.Unregister(request.caller());
  reply(v1::UnregisterResponse());
}

FERRY_ROUTE(Heartbeat) {
  if (registry_.Find(request.caller()).ok()) table_.OnHeartbeat(request);
  directory_.OnHeartbeat(request);
  registry_.Heartbeat(request, rpc, reply);
}

FERRY_ROUTE(LeaveBarrier) {
  // If this call has overtaken the arrival, logging the arrival as cancelled makes it a no-op.
  const Reply<v1::BarrierResponse> ignore = [](const auto&) {};
  if (const auto arrival = requests_.Admit(request.arrival(), ignore)) arrival(CallerGone());
  barriers_.Withdraw(request.arrival());
  reply(v1::LeaveBarrierResponse());
}

FERRY_ROUTE(DescribeCluster) {
  v1::DescribeClusterResponse response = admin_.Describe(request.only_workers());
  if (request.only_workers()) return reply(std::move(response));
  WaitList waits;
  barriers_.AddWaits(waits);
  directory_.AddWaits(waits);
  *response.mutable_waits() = waits.ToProto(rpc.now);
  directory_.ReportVersions(rpc.now, response);
  reply(std::move(response));
}

FERRY_ROUTE(ShutdownMaster) {
  if (absl::Status status = CheckMayShutDown(rpc); !status.ok()) return reply(status);
  reason_to_stop_ = absl::OkStatus();
  reply(v1::ShutdownMasterResponse());
}

template <typename Request, typename Response>
Reply<Response> MasterCore::Traced(const Request& request, Instant begin,
                                   const Reply<Response>& reply) {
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

template <typename Request, typename Response>
// NOLINTNEXTLINE(performance-unnecessary-value-param): some requests change `rpc`.
void MasterCore::Intercept(const Request& request, RpcContext rpc, const Reply<Response>& send) {
  if (stopping_) return send(MasterStopping());
  last_call_ = rpc.now;
  // A call that fails while this master stops may succeed with the next, so its caller retries.
  Reply<Response> reply = [this, send](absl::StatusOr<Response> response) {
    if (!response.ok() && stopping_) response = MasterStopping();
    send(std::move(response));
  };
  if (timeline_.on() && !kIsPeriodic<Request>) reply = Traced(request, rpc.now, reply);
  if constexpr (requires { request.step_reports(); }) {
    table_.AddStepReports(request.caller(), request.step_reports());
  }
  if constexpr (requires { request.request_id(); }) {
    reply = requests_.Admit(request, reply);
    if (!reply) return;
    rpc.dropped = {};  // The same request may be waiting on a new connection.
  }
  if (rpc.now >= workers_back_at_ || !NeedsAllWorkers(request)) return Route(request, rpc, reply);
  deferred_calls_.emplace_back([=, this](Instant now) {
    if (now < rpc.deadline) return Route(request, rpc, reply);
    reply(absl::DeadlineExceededError("the master has just restarted, and waits for its workers"));
  });
}

#define FERRY_HANDLE(method)                                                         \
  void MasterCore::Handle(const v1::method##Request& request, const RpcContext& rpc, \
                          const Reply<v1::method##Response>& reply) {                \
    Intercept(request, rpc, reply);                                                  \
  }
FERRY_MASTER_METHODS(FERRY_HANDLE)

}  // namespace tensorferry
