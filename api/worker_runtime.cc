#include "api/worker_runtime.h"

#include "api/worker_report.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "control/session_config.h"
#include "devices/worker_devices.h"
#include "graph/graph_service.h"
#include "jobs/specs.h"

namespace tensorferry {
namespace {

constexpr auto kOnControlThread = ProgressEngine::Callbacks::kLeaveToOthers;
constexpr size_t kLargestEagerLimit = 16 << 20;
constexpr size_t kSmallestBudget = 4 << 10;
constexpr Nanos kWaitForKernels = std::chrono::seconds(5);

absl::Status CheckLimits(const WorkerOptions& options) {
  if (options.eager_limit > kLargestEagerLimit) {
    return Invalid("eager_limit must be at most ", FormatByteSize(kLargestEagerLimit));
  }
  if (options.receive_budget < kSmallestBudget) {
    return Invalid("receive_budget must be at least ", FormatByteSize(kSmallestBudget));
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

absl::Status Stopped() { return absl::CancelledError("this worker has stopped"); }

}  // namespace

// A blocking call, which its caller or the worker's stop can cancel.
class WorkerRuntime::Call {
 public:
  Call(const WorkerRuntime& runtime, const CallOptions& options)
      : deadline_(After(options.timeout.value_or(runtime.timeout_))),
        by_caller_(options.cancel, [this] { cancel_.request_stop(); }),
        by_stop_(runtime.stopping_.get_token(), [this] { cancel_.request_stop(); }) {}

  Patience patience() const { return {deadline_, cancel_.get_token()}; }
  void Cancel() { cancel_.request_stop(); }

 private:
  const Instant deadline_;
  std::stop_source cancel_;
  std::stop_callback<std::function<void()>> by_caller_;
  std::stop_callback<std::function<void()>> by_stop_;
};

absl::StatusOr<std::shared_ptr<WorkerRuntime>> WorkerRuntime::Start(const WorkerOptions& options) {
  const Patience patience{After(options.timeout), options.cancel};
  FERRY_ASSIGN_OR_RETURN(const WorkerName name, WorkerName::Parse(options.name));
  FERRY_RETURN_IF_ERROR(CheckLimits(options));
  FERRY_ASSIGN_OR_RETURN(auto ops, OpRegistry::Load(options.ops, options.plugins));
  FERRY_ASSIGN_OR_RETURN(const Trust trust,
                         Trust::Load(options.credentials, Trust::Role::kServes, options.insecure));
  FERRY_ASSIGN_OR_RETURN(const WorkerAddresses addresses,
                         ChooseAddresses(options, trust, patience));
  FERRY_ASSIGN_OR_RETURN(DeviceManager devices, OpenDevices(name, options.gpu));
  auto engine = std::make_shared<ProgressEngine>();
  FERRY_ASSIGN_OR_RETURN(Transports transports,
                         Transports::Open(*engine, options.transport, addresses.data_interface,
                                          options.rdma, &devices, addresses.ports));
  std::shared_ptr<WorkerRuntime> runtime(
      new WorkerRuntime(options, trust, std::move(devices), addresses, std::move(engine),
                        std::move(transports), std::move(ops)),
      [](WorkerRuntime* unused) {
        if (!unused->fork_guard_.forked()) delete unused;
      });
  FERRY_RETURN_IF_ERROR(runtime->Serve(addresses, options, patience));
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
                const ProgressEngine::Lock lock(*engine_, kOnControlThread);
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
                                  const Patience& patience) {
  FERRY_ASSIGN_OR_RETURN(DataDirs data_dirs, DataDirs::From(options.data_dirs));
  const Nanos watchdog = After(options.watchdog, Instant()).time_since_epoch();
  FERRY_RETURN_IF_ERROR(server_.Start({std::bind_front(&LinkManager::Accept, &links_),
                                       std::bind_front(&WorkerRuntime::Describe, this)}));
  self_.set_address(addresses.Advertised(server_.address().port));
  registration_.emplace(master_, self_, key_, static_cast<Listener&>(*this), watchdog);
  if (addresses.metrics) {
    FERRY_ASSIGN_OR_RETURN(const int port, server_.ServeMetrics(*addresses.metrics, [this] {
      return DescribeMetrics();
    }));
    metrics_address_ = addresses.AdvertisedMetrics(port);
  }
  registration_->Advertise(ops_->Signatures(), metrics_address_);
  {
    const ProgressEngine::Lock lock(*engine_);
    engine_->meters().counts_transfers = addresses.metrics.has_value();
    rendezvous_.set_on_channel_waiting(std::bind_front(&Registration::Follow, &*registration_));
    sessions_.set_on_deleted(std::bind_front(&DirectoryClient::Forget, &directory()));
    sessions_.set_make_graphs([this](Rendezvous& rendezvous) {
      return std::make_unique<GraphService>(
          Workshop{engine_, ops_, kernel_threads_, allocation_limit_}, rendezvous);
    });
    links_.Start({self_.name(), self_.incarnation(), self_.address()},
                 std::bind_front(LinkSecret, key_),
                 std::bind_front(&WorkerServer::DialLink, &server_), rendezvous_);
  }
  const std::lock_guard lock(stop_mutex_);  // The first heartbeat may already tell it to stop.
  if (options.run_tasks.value_or(ops_->HasSourcesOrSinks())) {
    task_runner_.emplace(*this, ops_, std::move(data_dirs));
  }
  FERRY_RETURN_IF_ERROR(registration_->Start(patience));
  if (task_runner_) task_runner_->Start();
  server_.set_serving(true);
  return absl::OkStatus();
}

// Stopping.

void WorkerRuntime::Shutdown() {
  server_.set_serving(false);
  registration_->TurnLameDuck();
  if (task_runner_) task_runner_->Retire();
  graceful_stop_.Begin();
}

void WorkerRuntime::OnDismissed(const absl::Status& failure) { graceful_stop_.Dismiss(failure); }

void WorkerRuntime::Drain(const Patience& patience) {
  if (task_runner_) task_runner_->Retire();
  {
    const std::lock_guard lock(stop_mutex_);  // Stop must not overtake the consumers' last reports.
    draining_.request_stop();
  }
  server_.set_serving(false);
  size_t unfinished = 0;
  do {
    const ProgressEngine::Lock lock(*engine_, kOnControlThread);
    rendezvous_.BeginDraining();
    unfinished = rendezvous_.CountUnfinished();
  } while (unfinished > 0 && patience.Pause(std::chrono::milliseconds(2)));
  if (unfinished == 0 || patience.cancel.stop_requested()) return;
  Log(LogLevel::kWarning, name(), " cancels the transfers that outlasted its drain: ", unfinished);
}

void WorkerRuntime::Stop() {
  const std::lock_guard stop_lock(stop_mutex_);
  if (!stopping_.request_stop()) return;
  const absl::Status cause = failure();
  draining_.request_stop();
  if (task_runner_) task_runner_->Stop();
  {
    const ProgressEngine::Lock lock(*engine_);
    sessions_.DeleteAll({cause.ok() ? Stopped() : absl::CancelledError(cause.message()),
                         Error(absl::StatusCode::kUnavailable, name(), " has stopped")});
  }
  AnnounceNews();
  links_.Shutdown();
  threads_.Join();
  server_.StopMonitoring();  // While a profiler can still find this worker.
  if (registration_) registration_->Stop();
  const Instant deadline = Now() + kWaitForKernels;
  const int tasks = task_runner_ ? task_runner_->AwaitOps(deadline) : 0;
  if (const int running = tasks + kernel_threads_->Stop(deadline)) {
    Log(LogLevel::kWarning, name(), " stops with ops that have not returned: ", running);
  }
  server_.Stop();
  engine_->Stop();
}

// Joining and leaving.

absl::StatusOr<WorkerRuntime::Hold> WorkerRuntime::Join(const std::string& session,
                                                        const JoinOptions& options) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  if (stopping_.stop_requested()) return Stopped();
  if (const ProgressEngine::Lock lock(*engine_); rendezvous_.draining()) return ShuttingDown();
  FERRY_RETURN_IF_ERROR(CheckSessionName(session));
  for (const auto& [job, least] : options.wait_for) FERRY_RETURN_IF_ERROR(CheckJobName(job));
  FERRY_ASSIGN_OR_RETURN(const v1::SessionConfig config, MakeSessionConfig(options.create));

  const Call call(*this, {options.timeout, options.cancel});
  FERRY_ASSIGN_OR_RETURN(Hold hold, Enter(session, config, call.patience()));
  absl::Status status = AwaitMembers(hold.handle, options.wait_for, call.patience());
  if (status.ok()) return hold;
  Release(hold.handle);
  return status;
}

absl::StatusOr<JobSession> WorkerRuntime::JoinJob(const v1::Job& job, const Patience& patience) {
  FERRY_ASSIGN_OR_RETURN(const Hold hold,
                         Join(SessionNameOf(job), {.timeout = TimeUntil(patience.deadline),
                                                   .create = {.lease = absl::Seconds(1)},
                                                   .cancel = patience.cancel}));
  const ProgressEngine::Lock lock(*engine_);
  FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, sessions_.Find(hold.handle));
  return JobSession{hold.handle, session->rendezvous->port()};
}

absl::StatusOr<WorkerRuntime::Hold> WorkerRuntime::Enter(const std::string& session,
                                                         const v1::SessionConfig& config,
                                                         const Patience& patience) {
  while (true) {
    FERRY_ASSIGN_OR_RETURN(const uint64_t handle, registration_->Join(session, config, patience));
    absl::Status status;
    Hold hold{handle, ""};
    const bool known = AwaitNews(patience, [&] {
      const absl::StatusOr<WorkerSession*> found = sessions_.Find(handle);
      status = found.status();
      if (!found.ok()) return rendezvous_.EndingOf(handle) != nullptr;
      if ((*found)->membership.version() == 0) return false;
      ++(*found)->holders;
      hold.worker_name = (*found)->devices.worker().ToString();
      return true;
    });
    if (known && status.ok()) return hold;
    if (!known) {
      status = patience.cancel.stop_requested()
                   ? absl::CancelledError("cancelled")
                   : absl::DeadlineExceededError("the master did not send the session in time");
      LeaveIf(handle, status, "it gave up joining",
              [](WorkerSession& held) { return held.holders == 0; });
    }
    // CANCELLED: another thread left at the same moment, and took this membership with it.
    if (!absl::IsCancelled(status) || !patience.Pause(std::chrono::milliseconds(1))) return status;
  }
}

absl::Status WorkerRuntime::AwaitMembers(uint64_t handle, const std::map<std::string, int>& wanted,
                                         const Patience& patience) {
  if (wanted.empty()) return absl::OkStatus();
  absl::Status ended;
  std::string shortfall;
  std::shared_ptr<const MemberWait> wait;
  const bool in_time = AwaitNews(patience, [&] {
    const absl::StatusOr<WorkerSession*> found = sessions_.Find(handle);
    ended = found.status();
    if (!found.ok()) return true;
    shortfall = (*found)->membership.DescribeShortfall(wanted);
    if (!shortfall.empty() && wait == nullptr) wait = (*found)->NoteMemberWait(wanted);
    return shortfall.empty();
  });
  if (in_time) return ended;
  if (patience.cancel.stop_requested())
    return WithContext("cancelled", absl::CancelledError(shortfall));
  return Error(absl::StatusCode::kDeadlineExceeded, "timed out: ", shortfall);
}

void WorkerRuntime::Release(uint64_t handle) {
  LeaveIf(handle, absl::CancelledError("this worker left the session"), "it let go of it",
          [](WorkerSession& session) { return --session.holders == 0; });
}

void WorkerRuntime::Abort(uint64_t handle, const absl::Status& status) {
  LeaveIf(handle, status, absl::StrCat("it aborted: ", status.message()),
          [](WorkerSession&) { return true; });
}

void WorkerRuntime::LeaveIf(uint64_t handle, const absl::Status& status, const std::string& reason,
                            const std::function<bool(WorkerSession&)>& should_leave) {
  if (fork_guard_.forked() || stopping_.stop_requested()) return;
  {
    const ProgressEngine::Lock lock(*engine_);
    if (rendezvous_.EndingOf(handle) != nullptr) return;
    const absl::StatusOr<WorkerSession*> session = sessions_.Find(handle);
    if (session.ok() && !should_leave(**session)) return;
    registration_->NoteLeaving(handle, reason);
    if (session.ok()) (*session)->left.request_stop();
    sessions_.Delete(handle, {status, Error(absl::StatusCode::kUnavailable, name(),
                                            " left the session: ", reason)});
  }
  AnnounceNews();
  registration_->TellLeavings();
}

absl::Status WorkerRuntime::Close(uint64_t handle, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  v1::CloseSessionRequest request;
  request.set_request_id(RandomId());
  {
    const ProgressEngine::Lock lock(*engine_);
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, sessions_.Find(handle));
    request.set_name(session->name);
    request.set_id(session->id);
    engine_->Drain();  // Sends the acknowledgements that wait for a reply.
  }
  FERRY_RETURN_IF_ERROR(master_.Call(request, Call(*this, options).patience()).status());
  v1::MemberNews news;
  news.set_member_id(handle);
  news.set_ended("the session was closed");
  OnMemberNews(news).IgnoreError();
  return absl::OkStatus();
}

absl::Status WorkerRuntime::Barrier(uint64_t handle, const std::string& name,
                                    const BarrierOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckBarrierName(name));
  if (!options.job.empty()) FERRY_RETURN_IF_ERROR(CheckJobName(options.job));
  return AskMaster(handle, {options.timeout, options.cancel}, [&](const Patience& patience) {
    return registration_->Barrier(handle, name, options.job, patience);
  });
}

absl::Status WorkerRuntime::AskMaster(uint64_t handle, const CallOptions& options,
                                      const std::function<absl::Status(const Patience&)>& ask,
                                      const std::stop_token& also_cancel) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  Call call(*this, options);
  std::stop_token left;
  {
    const ProgressEngine::Lock lock(*engine_);
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, sessions_.Find(handle));
    left = session->left.get_token();
  }
  const std::stop_callback on_leaving(left, [&call] { call.Cancel(); });
  const std::stop_callback on_other_cause(also_cancel, [&call] { call.Cancel(); });
  absl::Status status = ask(call.patience());
  if (status.ok() || !left.stop_requested()) return status;
  const ProgressEngine::Lock lock(*engine_);
  return sessions_.Find(handle).status();
}

absl::StatusOr<uint64_t> WorkerRuntime::Extend(uint64_t handle, v1::ExtendSessionRequest& request,
                                               const CallOptions& options) {
  request.set_request_id(RandomId());
  uint64_t version = 0;
  FERRY_RETURN_IF_ERROR(AskMaster(handle, options, [&](const Patience& patience) {
    FERRY_ASSIGN_OR_RETURN(const auto response, master_.Call(request, patience));
    version = response.session().version();
    return absl::OkStatus();
  }));
  return version;
}

absl::StatusOr<v1::StepPlan> WorkerRuntime::PlanStep(const v1::PlanStepRequest& request,
                                                     const CallOptions& options) {
  v1::StepPlan plan;
  FERRY_RETURN_IF_ERROR(AskMaster(request.member_id(), options, [&](const Patience& patience) {
    FERRY_ASSIGN_OR_RETURN(plan, registration_->PlanStep(request, patience));
    const bool known = AwaitNews(patience, [&] {
      const absl::StatusOr<WorkerSession*> found = sessions_.Find(request.member_id());
      return !found.ok() || (*found)->membership.version() >= plan.session_version();
    });
    if (known) return absl::OkStatus();
    return patience.cancel.stop_requested()
               ? absl::CancelledError("cancelled")
               : absl::DeadlineExceededError("the master did not send the members in time");
  }));
  return plan;
}

absl::StatusOr<MemberChange> WorkerRuntime::NextChange(uint64_t handle, ChangeQueue& queue,
                                                       const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  absl::StatusOr<MemberChange> next;
  const Patience patience{After(options.timeout.value_or(timeout_)), options.cancel};
  const bool in_time = AwaitNews(patience, [&] {
    if (!queue.changes.empty()) {
      next = std::move(queue.changes.front());
      queue.changes.pop_front();
    } else if (queue.overflowed) {
      next = Error(absl::StatusCode::kResourceExhausted, "more than ", ChangeQueue::kLongest,
                   " changes went unread, and later ones were dropped");
    } else if (const absl::Status ended = sessions_.Find(handle).status(); !ended.ok()) {
      next = ended;
    } else {
      return false;
    }
    return true;
  });
  if (in_time) return next;
  return options.cancel.stop_requested() ? absl::CancelledError("cancelled")
                                         : absl::DeadlineExceededError("nothing changed in time");
}

// News from the master.

bool WorkerRuntime::AwaitNews(const Patience& patience, const std::function<bool()>& condition) {
  std::unique_lock lock(news_mutex_);
  while (true) {
    const uint64_t seen = news_count_;
    lock.unlock();
    if (const ProgressEngine::Lock engine_lock(*engine_); condition()) return true;
    lock.lock();
    if (!news_arrived_.wait_until(lock, patience.cancel, patience.deadline,
                                  [&] { return news_count_ != seen; })) {
      return false;
    }
  }
}

void WorkerRuntime::AnnounceNews() {
  const std::lock_guard lock(news_mutex_);
  ++news_count_;
  news_arrived_.notify_all();
}

void WorkerRuntime::OnRegistered(Nanos heartbeat_timeout) {
  const ProgressEngine::Lock lock(*engine_, kOnControlThread);
  links_.set_peer_timeout(heartbeat_timeout);
}

void WorkerRuntime::OnTraced(uint64_t trace_id) {
  const ProgressEngine::Lock lock(*engine_, kOnControlThread);
  engine_->timeline().Expect(trace_id, Now());
}

absl::Status WorkerRuntime::OnMemberNews(const v1::MemberNews& news) {
  absl::Status status;
  {
    const ProgressEngine::Lock lock(*engine_, kOnControlThread);
    if (stopping_.stop_requested()) return status;
    engine_->Drain();
    status = news.has_session() ? sessions_.Apply(news.member_id(), news.session())
                                : absl::AbortedError(news.ended());
    if (!status.ok()) sessions_.Delete(news.member_id(), {status, status});
  }
  AnnounceNews();
  return status;
}

void WorkerRuntime::OnReset(const v1::ResourceReset& reset) {
  const ProgressEngine::Lock lock(*engine_, kOnControlThread);
  sessions_.ClearContainers(reset);
}

void WorkerRuntime::OnForgotten(const absl::Status& reason) {
  {
    const ProgressEngine::Lock lock(*engine_, kOnControlThread);
    sessions_.DeleteAll({reason, WithContext(name(), reason)});
  }
  AnnounceNews();
}

// For those who watch.

v1::DescribeWorkerResponse WorkerRuntime::Describe() {
  const ProgressEngine::Lock lock(*engine_, kOnControlThread);
  return DescribeWorker(name(), sessions_, links_);
}

std::string WorkerRuntime::DescribeMetrics() {
  const uint64_t missed = registration_->CountMissedHeartbeats();
  const MetricsPage page = [&] {
    const ProgressEngine::Lock lock(*engine_, kOnControlThread);
    return WorkerMetrics(name(), sessions_, links_, engine_->meters(), missed);
  }();
  return page.ToText();
}

}  // namespace tensorferry
