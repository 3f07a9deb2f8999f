#include "control/client/trace_collector.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <thread>

#include "base/exhaustion.h"
#include "base/status.h"
#include "base/system.h"
#include "control/client/master_client.h"
#include "control/rpc/fan_out.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// Each round interrupts every server. One buffer holds this long at a million spans a second.
constexpr Nanos kMinPause = 250ms;
constexpr Nanos kMaxPause = 1s;
constexpr Nanos kListingTime = 500ms;
constexpr Nanos kAnswerTime = 3s;

}  // namespace

class TraceCollector::Impl {
 public:
  Impl(const HostPort& master, const Trust& trust) : trust_(trust), master_(master, trust) {}

  absl::Status Start(const WaitLimit& wait_limit) {
    Add("master", master_.address(), 0);
    FERRY_RETURN_IF_ERROR(FindWorkers(wait_limit));
    began_ = Now();
    Collect(/*stop=*/false);
    absl::Status status = servers_[0].problem;
    // The master tells later workers itself, but not those that came just before it began.
    if (status.ok()) Round(/*stop=*/false);
    // The thread starts even after a failure, because it is what stops the workers' recording.
    status.Update(CatchExhaustion(
        [this] { thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); }); }));
    if (!thread_.joinable()) Collect(/*stop=*/true);
    return status;
  }

  Result Stop() {
    thread_.request_stop();
    thread_.join();
    for (Server& server : servers_) {
      if (!server.problem.ok()) {
        result_.problems.push_back(
            absl::StrCat(server.traced.name, ": ", server.problem.message()));
      }
      if (server.offset == nullptr) continue;
      server.traced.zero_ns = NanosecondsOf(began_) + server.offset->estimate();
      result_.servers.push_back(std::move(server.traced));
    }
    return std::move(result_);
  }

 private:
  // How far a server's clock is ahead of ours. Each call bounds that from both sides.
  class ClockOffset {
   public:
    void Narrow(const TimedAnswer<v1::RecordResponse>& answer) {
      least_ = std::max(least_, answer.response->now_ns() - NanosecondsOf(answer.answered_at));
      most_ = std::min(most_, answer.response->now_ns() - NanosecondsOf(answer.asked_at));
    }
    int64_t estimate() const { return std::midpoint(least_, most_); }

   private:
    int64_t least_ = std::numeric_limits<int64_t>::min();
    int64_t most_ = std::numeric_limits<int64_t>::max();
  };

  struct Server {
    TracedServer traced;
    std::shared_ptr<RpcTarget> target;    // Dropped once the server has no more to give.
    uint64_t incarnation = 0;             // 0 for the master.
    const ClockOffset* offset = nullptr;  // Once it has answered.
    absl::Status problem = {};
  };

  void Run(const std::stop_token& stop) {
    // With many workers, the rounds must not keep the master busy.
    for (Nanos round{};
         WaitLimit{.cancel = stop}.Pause(std::clamp(4 * round, kMinPause, kMaxPause));) {
      const Instant start = Now();
      Round(/*stop=*/false);
      round = Now() - start;
    }
    Collect(/*stop=*/true);
    Round(/*stop=*/true);  // For workers that registered since the last listing.
  }

  void Round(bool stop) {
    FindWorkers({Now() + kListingTime}).IgnoreError();  // Transfers outlast a master.
    Collect(stop);
  }

  void Add(std::string name, const std::string& address, uint64_t incarnation) {
    if (!known_.insert(incarnation).second) return;
    servers_.push_back(
        {{std::move(name)}, std::make_shared<RpcTarget>(address, trust_), incarnation});
  }

  absl::Status FindWorkers(const WaitLimit& wait_limit) {
    v1::DescribeClusterRequest request;
    request.set_only_workers(true);
    FERRY_ASSIGN_OR_RETURN(const auto cluster, master_.Call(request, wait_limit));
    std::set<uint64_t> listed = {0};
    for (const v1::Worker& worker : cluster.workers()) {
      Add(worker.name(), worker.address(), worker.incarnation());
      listed.insert(worker.incarnation());
    }
    // Drop an unlisted server only if it also fails: a restarted master may not list it yet.
    for (Server& server : servers_) {
      if (!server.problem.ok() && !listed.contains(server.incarnation)) server.target.reset();
    }
    return absl::OkStatus();
  }

  void Collect(bool stop) {
    v1::RecordRequest request;
    request.set_id(id_);
    request.set_stop(stop);
    std::vector<Server*> asked;
    std::vector<std::shared_ptr<RpcTarget>> targets;
    for (Server& server : servers_) {
      if (!server.target) continue;
      asked.push_back(&server);
      targets.push_back(server.target);
    }
    auto answers = FanOut(targets, trust_, Now() + kAnswerTime,
                          &v1::ProfilerService::Stub::AsyncRecord, request);
    for (size_t i = 0; i < asked.size(); ++i) {
      Take(*asked[i], answers[i]);
      if (stop) asked[i]->target.reset();
    }
  }

  void Take(Server& server, TimedAnswer<v1::RecordResponse>& answer) {
    if (!answer.response.ok()) return server.problem.Update(answer.response.status());
    v1::RecordResponse& response = *answer.response;
    ClockOffset& offset = offsets_[response.clock()];
    offset.Narrow(answer);
    server.offset = &offset;
    if (response.last()) server.target.reset();
    const uint64_t count = response.spans().begin_ns_size();
    const bool fits = result_.spans < kMaxSpans;
    result_.dropped += response.dropped() + (fits ? 0 : count);
    if (!fits || count == 0) return;
    result_.spans += count;
    server.traced.batches.push_back(std::move(*response.mutable_spans()));
  }

  const Trust trust_;
  const uint64_t id_ = RandomId();
  MasterClient master_;
  Instant began_;
  std::vector<Server> servers_;
  std::set<uint64_t> known_;
  // Servers that share a clock share an offset, so that their spans keep their order.
  std::map<std::string, ClockOffset> offsets_;
  Result result_;
  std::jthread thread_;
};

TraceCollector::TraceCollector(const HostPort& master, const Trust& trust)
    : impl_(std::make_unique<Impl>(master, trust)) {}

TraceCollector::~TraceCollector() = default;

absl::Status TraceCollector::Start(const WaitLimit& wait_limit) { return impl_->Start(wait_limit); }

TraceCollector::Result TraceCollector::Stop() { return impl_->Stop(); }

}  // namespace tensorferry
