#include "tensorferry/client.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"

#include "api/client_impl.h"
#include "api/client_inventory.h"
#include "api/graph_impl.h"
#include "base/config/settings.h"
#include "base/exhaustion.h"
#include "control/rpc/grpc_start.h"
#include "control/sessions/session_config.h"
#include "graph/nodes.h"

namespace tensorferry {
namespace {

// Describe waits this long for each worker, so that a frozen one does not hold up the rest.
constexpr absl::Duration kDescribeWorkerTimeout = absl::Seconds(2);

SessionInfo InfoOf(const v1::Session& session) {
  SessionInfo info{session.name(),  session.version(), {},
                   session.nodes(), session.steps(),   session.failed_steps()};
  for (int64_t latency : session.step_latencies_ns()) {
    info.step_latencies.push_back(absl::Nanoseconds(latency));
  }
  info.members.assign(session.members().begin(), session.members().end());
  std::ranges::sort(info.members, WorkerNameLess);
  return info;
}

WorkerInfo InfoOf(const v1::Worker& worker,
                  const absl::StatusOr<v1::DescribeWorkerResponse>& answer) {
  WorkerInfo info;
  info.name = worker.name();
  info.address = worker.address();
  info.devices.assign(worker.devices().begin(), worker.devices().end());
  info.reachable = answer.status();
  if (!answer.ok()) return info;
  info.sessions.assign(answer->sessions().begin(), answer->sessions().end());
  for (const v1::LinkReport& link : answer->links()) {
    info.links.push_back(
        {link.peer(),
         {static_cast<Transport>(link.transport()), link.interface(), link.fallback_reason(),
          static_cast<GpuPath>(link.gpu()), link.gpu_fallback_reason(), link.encrypted()}});
  }
  return info;
}

void AddWaits(const v1::Waits& waits, ClusterInfo& info) {
  info.waiting += waits.count();
  for (const v1::Wait& wait : waits.oldest()) {
    info.waits.push_back({wait.worker(), wait.session(), wait.what(), wait.cause(),
                          absl::Nanoseconds(wait.waited_ns())});
  }
}

// Only a worker can carry a large constant, so a client refuses one.
absl::Status CheckConstantsAreSmall(const v1::Graph& graph) {
  for (const v1::Node& node : graph.node()) {
    if (!node.has_value()) continue;
    FERRY_RETURN_IF_ERROR(AtNode(node.name(), CheckMayCrossGrpc(node.value())));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const ClientOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckVariables(options));
  FERRY_ASSIGN_OR_RETURN(const HostPort master, MasterClient::ParseAddress(options.master));
  FERRY_ASSIGN_OR_RETURN(const Trust trust, Trust::Load(options.credentials,
                                                        Trust::Role::kCallsOnly, options.insecure));
  FERRY_RETURN_IF_ERROR(StartGrpc());
  std::unique_ptr<Impl> impl;
  FERRY_RETURN_IF_ERROR(
      CatchExhaustion([&] { impl = std::make_unique<Impl>(master, trust, options.timeout); }));
  return Client(std::move(impl));
}

Client::Client(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;
Client::~Client() = default;

absl::StatusOr<SessionInfo> Client::CreateSession(std::string_view name,
                                                  const SessionOptions& session,
                                                  const CallOptions& options) {
  return CreateSessionWithGraph(name, Graph(), session, options);
}

absl::StatusOr<SessionInfo> Client::CreateSessionWithGraph(std::string_view name,
                                                           const Graph& graph,
                                                           const SessionOptions& session,
                                                           const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckSessionName(name));
  FERRY_RETURN_IF_ERROR(graph.status());
  FERRY_RETURN_IF_ERROR(CheckConstantsAreSmall(graph.impl_->graph));
  v1::CreateSessionRequest request;
  *request.mutable_graph() = graph.impl_->graph;
  request.set_name(std::string(name));
  FERRY_ASSIGN_OR_RETURN(*request.mutable_config(), MakeSessionConfig(session));
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(request, options));
  impl_->leases().Hold(response.session());
  return InfoOf(response.session());
}

absl::StatusOr<SessionInfo> Client::ExtendSession(std::string_view name, uint64_t version,
                                                  const std::vector<std::string>& filters,
                                                  const CallOptions& options) {
  return ExtendSessionWithGraph(name, version, Graph(), filters, options);
}

absl::StatusOr<SessionInfo> Client::ExtendSessionWithGraph(std::string_view name, uint64_t version,
                                                           const Graph& graph,
                                                           const std::vector<std::string>& filters,
                                                           const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckSessionName(name));
  FERRY_RETURN_IF_ERROR(DeviceFilters::Parse(filters).status());
  FERRY_RETURN_IF_ERROR(graph.status());
  FERRY_RETURN_IF_ERROR(CheckConstantsAreSmall(graph.impl_->graph));
  v1::ExtendSessionRequest request;
  *request.mutable_graph() = graph.impl_->graph;
  request.set_name(std::string(name));
  request.set_version(version);
  request.mutable_filters()->Add(filters.begin(), filters.end());
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(request, options));
  return InfoOf(response.session());
}

absl::Status Client::CloseSession(std::string_view name, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckSessionName(name));
  v1::CloseSessionRequest request;
  request.set_name(std::string(name));
  return impl_->Call(request, options).status();
}

absl::Status Client::Reset(const ResetOptions& reset, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(DeviceFilters::Parse(reset.filters).status());
  v1::ResetRequest request;
  request.mutable_filters()->Add(reset.filters.begin(), reset.filters.end());
  for (const std::string& container : reset.containers) {
    if (!IsUtf8(container)) return Invalid("the container ", Quoted(container), " is not UTF-8");
    request.add_containers(container);
  }
  if (reset.containers.empty()) request.add_containers("");
  return impl_->Call(request, options).status();
}

absl::StatusOr<std::vector<std::string>> Client::ListDevices(std::string_view session,
                                                             const CallOptions& options) {
  if (!session.empty()) FERRY_RETURN_IF_ERROR(CheckSessionName(session));
  v1::ListDevicesRequest request;
  request.set_session(std::string(session));
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(request, options));
  return std::vector<std::string>(response.devices().begin(), response.devices().end());
}

absl::StatusOr<std::vector<OpInfo>> Client::ListOps(std::string_view session,
                                                    const CallOptions& options) {
  if (!session.empty()) FERRY_RETURN_IF_ERROR(CheckSessionName(session));
  v1::ListOpsRequest request;
  request.set_session(std::string(session));
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(request, options));
  const auto list = [](const auto& names) { return std::vector(names.begin(), names.end()); };
  std::vector<OpInfo> ops;
  for (const v1::ListOpsResponse::Entry& entry : response.ops()) {
    const v1::OpSignature& op = entry.signature();
    ops.push_back({op.name(), list(op.inputs()), list(op.outputs()), op.on_host(), op.on_gpu(),
                   list(entry.workers()),
                   absl::AsciiStrToLower(v1::OpSignature::Kind_Name(op.kind()))});
  }
  return ops;
}

absl::StatusOr<ClusterInfo> Client::Describe(const CallOptions& options) {
  const Instant deadline = After(impl_->TimeoutOf(options));
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(v1::DescribeClusterRequest(), options));
  std::vector<std::string> addresses;
  for (const v1::Worker& worker : response.workers()) addresses.push_back(worker.address());
  const auto answers =
      DescribeWorkers(addresses, impl_->trust(), std::min(deadline, After(kDescribeWorkerTimeout)));

  const std::set<uint64_t> lame_ducks(response.lame_ducks().begin(), response.lame_ducks().end());
  ClusterInfo info;
  for (int i = 0; i < response.workers_size(); ++i) {
    info.workers.push_back(InfoOf(response.workers(i), answers[i]));
    info.workers.back().lame_duck = lame_ducks.contains(response.workers(i).incarnation());
    if (answers[i].ok()) AddWaits(answers[i]->waits(), info);
  }
  AddWaits(response.waits(), info);
  std::ranges::stable_sort(info.waits, std::greater(), &WaitInfo::waited);
  for (const v1::Session& session : response.sessions()) info.sessions.push_back(InfoOf(session));
  AddInventory(response, answers, info);
  return info;
}

absl::Status Client::Coordinate(const Hook& hook, const CallOptions& options) {
  const Instant deadline = After(impl_->TimeoutOf(options));
  v1::AwaitLameDucksResponse found;
  do {
    // The master answers a little before the call would end.
    const absl::Duration left = absl::FromChrono(deadline - Now()) + absl::Milliseconds(250);
    FERRY_ASSIGN_OR_RETURN(found, impl_->Call(v1::AwaitLameDucksRequest(), {left, options.cancel}));
  } while (found.workers().empty() && Now() < deadline);
  if (found.workers().empty())
    return absl::DeadlineExceededError("no worker turned lame duck in time");

  std::vector<std::string> names;
  v1::ShutdownWorkersRequest request;
  for (const v1::Worker& worker : found.workers()) {
    names.push_back(worker.name());
    request.add_incarnations(worker.incarnation());  // Another worker may have its name by then.
  }
  FERRY_RETURN_IF_ERROR(hook(names));
  // A new timeout: the hook's time does not count, and a zero timeout must still tell the workers.
  return impl_
      ->Call(request, {std::max(impl_->TimeoutOf(options), kDescribeWorkerTimeout), options.cancel})
      .status();
}

absl::Status Client::ShutdownWorker(std::string_view name, const CallOptions& options) {
  FERRY_ASSIGN_OR_RETURN(const WorkerName worker, WorkerName::Parse(name));
  v1::ShutdownWorkersRequest request;
  request.add_names(worker.ToString());
  return impl_->Call(request, options).status();
}

absl::Status Client::ShutdownMaster(const CallOptions& options) {
  return impl_->Call(v1::ShutdownMasterRequest(), options).status();
}

}  // namespace tensorferry
