#include "api/worker_runtime.h"

#include <algorithm>

#include "absl/strings/str_join.h"

#include "base/status.h"
#include "base/text.h"
#include "control/roster.h"
#include "control/session_config.h"
#include "devices/worker_devices.h"

namespace tensorferry {
namespace {

constexpr auto kOnControlThread = ProgressEngine::Callbacks::kLeaveToOthers;
constexpr size_t kLargestEagerLimit = 16 << 20;
constexpr size_t kSmallestBudget = 4 << 10;

absl::Status CheckLimits(const WorkerOptions& options) {
  if (options.eager_limit > kLargestEagerLimit) {
    return Invalid("eager_limit must be at most ", FormatByteSize(kLargestEagerLimit));
  }
  if (options.receive_budget < kSmallestBudget) {
    return Invalid("receive_budget must be at least ", FormatByteSize(kSmallestBudget));
  }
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

// What `wanted` still lacks; empty if nothing. A worker that came and went while this member was
// here has joined, even if both pieces of news came at once.
std::string DescribeShortfall(const v1::Session& session, uint64_t own_id,
                              const std::map<std::string, int>& wanted) {
  std::map<std::string, std::vector<std::string>> joined;
  const auto count = [&](const std::string& name) {
    joined[WorkerName::Parse(name).value_or(WorkerName()).job].push_back(name);
  };
  uint64_t own_version = 0;
  for (const v1::Member& member : session.members()) {
    if (member.id() == own_id) own_version = member.joined_version();
    count(member.worker().name());
  }
  for (const v1::Departure& departure : session.departures()) {
    if (!departure.died() && departure.version() > own_version) count(departure.name());
  }
  std::vector<std::string> shortfalls;
  for (const auto& [job, least] : wanted) {
    const std::vector<std::string>& names = joined[job];
    if (std::ssize(names) >= least) continue;
    std::vector<std::string> absent;
    for (int task = 0; task < least && absent.size() < 16; ++task) {
      const std::string name = WorkerName{job, 0, task}.ToString();
      if (std::find(names.begin(), names.end(), name) == names.end()) absent.push_back(name);
    }
    shortfalls.push_back(absl::StrCat(names.size(), " of ", least, " workers of the job ", job,
                                      " have joined (not among them: ", ListNames(absent), ")"));
  }
  return absl::StrJoin(shortfalls, "; ");
}

}  // namespace

// A blocking call, which its caller or the worker's stop can cancel.
class WorkerRuntime::Call {
 public:
  Call(const WorkerRuntime& runtime, const CallOptions& options)
      : deadline_(After(options.timeout.value_or(runtime.timeout_))),
        by_caller_(options.cancel, [this] { cancel_.request_stop(); }),
        by_stop_(runtime.stopping_.get_token(), [this] { cancel_.request_stop(); }) {}

  Patience patience() const { return {deadline_, cancel_.get_token()}; }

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
  FERRY_ASSIGN_OR_RETURN(const WorkerAddresses addresses, ChooseAddresses(options, patience));
  FERRY_ASSIGN_OR_RETURN(DeviceManager devices, OpenDevices(name, options.gpu));
  auto engine = std::make_shared<ProgressEngine>();
  FERRY_ASSIGN_OR_RETURN(Transports transports,
                         Transports::Open(*engine, options.transport, addresses.data_interface,
                                          options.rdma, &devices));
  std::shared_ptr<WorkerRuntime> runtime(
      new WorkerRuntime(options, std::move(devices), addresses, std::move(engine),
                        std::move(transports)),
      [](WorkerRuntime* unused) {
        if (!unused->fork_guard_.forked()) delete unused;
      });
  FERRY_RETURN_IF_ERROR(runtime->Serve(addresses, patience));
  return runtime;
}

WorkerRuntime::WorkerRuntime(const WorkerOptions& options, DeviceManager devices,
                             const WorkerAddresses& addresses,
                             std::shared_ptr<ProgressEngine> engine, Transports transports)
    : timeout_(options.timeout),
      devices_(std::move(devices)),
      engine_(std::move(engine)),
      links_(*engine_, std::move(transports),
             {.eager_limit = options.eager_limit,
              .receive_budget = options.receive_budget,
              .allow_staging = options.gpu.allow_staging}),
      rendezvous_(*engine_, links_),
      sessions_(*engine_, rendezvous_, devices_),
      server_(addresses.listen, options.insecure),
      master_(addresses.master) {
  self_.set_name(devices_.worker().ToString());
  self_.set_incarnation(RandomId());
  self_.set_link_secret(RandomId());
  for (DeviceId id : devices_.ids()) self_.add_devices(ToString(id));
}

absl::Status WorkerRuntime::Serve(const WorkerAddresses& addresses, const Patience& patience) {
  FERRY_RETURN_IF_ERROR(server_.Start({std::bind_front(&LinkManager::Accept, &links_),
                                       std::bind_front(&WorkerRuntime::Describe, this)}));
  self_.set_address(addresses.Advertised(server_.address().port));
  {
    const ProgressEngine::Lock lock(*engine_);
    links_.Start({self_.name(), self_.incarnation(), self_.address(), self_.link_secret()},
                 std::bind_front(&WorkerServer::DialLink, &server_), rendezvous_);
  }
  return registration_.emplace(master_, self_, static_cast<Listener&>(*this)).Start(patience);
}

void WorkerRuntime::Stop() {
  const std::lock_guard stop_lock(stop_mutex_);
  if (!stopping_.request_stop()) return;
  {
    const ProgressEngine::Lock lock(*engine_);
    sessions_.DeleteAll({Stopped(), Error(absl::StatusCode::kUnavailable, name(), " has stopped")});
  }
  links_.Shutdown();
  if (registration_) registration_->Stop();
  server_.Stop();
  engine_->Stop();
}

// Joining and leaving.

absl::StatusOr<uint64_t> WorkerRuntime::Join(const std::string& session,
                                             const JoinOptions& options) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  if (stopping_.stop_requested()) return Stopped();
  FERRY_RETURN_IF_ERROR(CheckSessionName(session));
  for (const auto& [job, least] : options.wait_for) FERRY_RETURN_IF_ERROR(CheckJobName(job));
  FERRY_ASSIGN_OR_RETURN(const v1::SessionConfig config, MakeSessionConfig(options.create));

  const Call call(*this, {options.timeout, options.cancel});
  FERRY_ASSIGN_OR_RETURN(const uint64_t handle, Hold(session, config, call.patience()));
  const absl::Status status = AwaitMembers(handle, options.wait_for, call.patience());
  if (status.ok()) return handle;
  Release(handle);
  return status;
}

absl::StatusOr<uint64_t> WorkerRuntime::Hold(const std::string& session,
                                             const v1::SessionConfig& config,
                                             const Patience& patience) {
  while (true) {
    FERRY_ASSIGN_OR_RETURN(const uint64_t handle, registration_->Join(session, config, patience));
    absl::Status status;
    const bool known = AwaitNews(patience, [&] {
      const absl::StatusOr<WorkerSession*> found = sessions_.Find(handle);
      if (found.ok()) ++(*found)->holders;
      status = found.status();
      return found.ok() || rendezvous_.EndingOf(handle) != nullptr;
    });
    if (status.ok()) return handle;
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
  absl::Status ended;
  std::string shortfall;
  const bool in_time = wanted.empty() || AwaitNews(patience, [&] {
                         const absl::StatusOr<WorkerSession*> found = sessions_.Find(handle);
                         ended = found.status();
                         if (found.ok())
                           shortfall = DescribeShortfall((*found)->state, handle, wanted);
                         return !found.ok() || shortfall.empty();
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
    sessions_.Delete(handle, {status, Error(absl::StatusCode::kUnavailable, name(),
                                            " left the session: ", reason)});
  }
  AnnounceNews();
  registration_->Leave(handle, reason);
}

absl::Status WorkerRuntime::Close(uint64_t handle, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  v1::CloseSessionRequest request;
  {
    const ProgressEngine::Lock lock(*engine_);
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, sessions_.Find(handle));
    request.set_name(session->name);
    request.set_id(session->state.id());
    engine_->Drain();  // Sends the acknowledgements that wait for a reply.
  }
  FERRY_RETURN_IF_ERROR(master_.Call(request, Call(*this, options).patience()).status());
  v1::MemberNews news;
  news.set_member_id(handle);
  news.set_ended("the session was closed");
  OnMemberNews(news);
  return absl::OkStatus();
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

void WorkerRuntime::OnMemberNews(const v1::MemberNews& news) {
  {
    const ProgressEngine::Lock lock(*engine_, kOnControlThread);
    if (stopping_.stop_requested()) return;
    engine_->Drain();
    const absl::Status status = news.has_session()
                                    ? sessions_.Apply(news.member_id(), news.session())
                                    : absl::AbortedError(news.ended());
    if (!status.ok()) sessions_.Delete(news.member_id(), {status, status});
  }
  AnnounceNews();
}

void WorkerRuntime::OnForgotten(const absl::Status& reason) {
  {
    const ProgressEngine::Lock lock(*engine_, kOnControlThread);
    sessions_.DeleteAll({reason, WithContext(name(), reason)});
  }
  AnnounceNews();
}

v1::DescribeWorkerResponse WorkerRuntime::Describe() {
  v1::DescribeWorkerResponse response;
  const ProgressEngine::Lock lock(*engine_, kOnControlThread);
  for (std::string& session : sessions_.Names()) response.add_sessions(std::move(session));
  for (v1::LinkReport& link : links_.Report()) *response.add_links() = std::move(link);
  return response;
}

}  // namespace tensorferry
