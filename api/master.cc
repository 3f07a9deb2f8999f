#include "tensorferry/master.h"

#include "base/config/settings.h"
#include "base/exhaustion.h"
#include "base/status.h"
#include "base/system.h"
#include "control/master/master_server.h"
#include "control/rpc/grpc_start.h"
#include "graph/planner/rules.h"
#include "jobs/master/dispatcher.h"
#include "jobs/worker/file_ops.h"
#include "tensorferry/options.h"

namespace tensorferry {
namespace {

constexpr int kDefaultMetricsPort = 7421;
constexpr int kThreadsToStart = 3;

absl::StatusOr<MasterSettings> SettingsFrom(const MasterOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckVariables(options));
  if (options.heartbeat_interval < absl::Milliseconds(1) ||
      options.heartbeat_interval > absl::Hours(1)) {
    return Invalid("the heartbeat interval must be between 1 ms and an hour");
  }
  if (options.heartbeat_misses < 2 || options.heartbeat_misses > 10'000) {
    return Invalid("the number of missed heartbeats must be between 2 and 10000");
  }
  if (options.session_lease < absl::Milliseconds(1)) {
    return Invalid("the session lease must be at least 1 ms");
  }
  if (options.max_sessions < 1) return Invalid("the limit on sessions must be at least 1");
  if (options.watchdog < std::max(2 * options.heartbeat_interval, absl::Milliseconds(200))) {
    return Invalid("the watchdog must be at least two heartbeat intervals, and 200 ms");
  }
  FERRY_ASSIGN_OR_RETURN(Trust trust,
                         Trust::Load(options.credentials, Trust::Role::kServes, options.insecure));
  FERRY_ASSIGN_OR_RETURN(HostPort listen, HostPort::Parse(options.listen, kDefaultMasterPort));
  GraphRules rules = MakeGraphRules();
  for (const v1::OpSignature& op : FileOpSignatures()) *rules.builtin_ops.Add() = op;
  return MasterSettings{
      std::move(listen),
      std::move(trust),
      absl::ToChronoNanoseconds(options.heartbeat_interval),
      options.heartbeat_misses,
      absl::ToChronoNanoseconds(options.session_lease),
      static_cast<size_t>(options.max_sessions),
      options.state_dir,
      absl::ToChronoNanoseconds(options.watchdog),
      std::move(rules),
      [](const WorkerRegistry& registry) { return std::make_unique<Dispatcher>(registry); }};
}

}  // namespace

class Master::Impl {
 public:
  explicit Impl(const MasterSettings& settings) : server(settings) {}

  ProcessLocal<MasterServer> server;
  std::string address;
  std::string metrics_address;
};

absl::StatusOr<Master> Master::Start(const MasterOptions& options) {
  FERRY_ASSIGN_OR_RETURN(const MasterSettings settings, SettingsFrom(options));
  absl::Status room = StartGrpc();
  if (room.ok()) room = CheckRoomForThreads(kThreadsToStart);
  FERRY_RETURN_IF_ERROR(WithContext("cannot start a master", room));
  auto impl = std::make_unique<Impl>(settings);
  FERRY_RETURN_IF_ERROR(impl->server->Start());
  impl->address = impl->server->address().ToString();
  if (!options.metrics.empty()) {
    FERRY_ASSIGN_OR_RETURN(HostPort metrics, HostPort::Parse(options.metrics, kDefaultMetricsPort));
    FERRY_ASSIGN_OR_RETURN(metrics.port, impl->server->ServeMetrics(metrics));
    impl->metrics_address = metrics.ToString();
  }
  return Master(std::move(impl));
}

Master::Master(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Master::Master(Master&&) noexcept = default;
Master& Master::operator=(Master&&) noexcept = default;
Master::~Master() = default;

const std::string& Master::address() const { return impl_->address; }

const std::string& Master::metrics_address() const { return impl_->metrics_address; }

void Master::Stop() {
  if (!impl_->server.forked()) impl_->server->Stop();
}

bool Master::AwaitStop(absl::Duration timeout) const {
  return impl_->server.forked() || impl_->server->AwaitStop(timeout);
}

absl::Status Master::failure() const {
  return impl_->server.forked() ? absl::OkStatus() : impl_->server->failure();
}

}  // namespace tensorferry
