#include "perf/bench/agent/agent.h"

#include <filesystem>

#include "absl/strings/match.h"

#include "base/net/network.h"
#include "base/status.h"
#include "base/system.h"
#include "dataplane/hardware/rdma_ports.h"
#include "devices/gpu.h"
#include "perf/bench/agent/flow_endpoint.h"
#include "perf/common/process_usage.h"

namespace tensorferry::bench {
namespace {

int ChooseGpu(const WorkerOptions& own, const Assignment& assignment) {
  if (assignment.gpu < 0) return -1;
  std::vector<int> allowed = own.gpu.devices.value_or(std::vector<int>());
  if (own.gpu.devices && allowed.empty())
    Check(absl::FailedPreconditionError("the worker was started without GPUs"));
  if (!assignment.gpu_is_a_turn) {
    if (own.gpu.devices && std::count(allowed.begin(), allowed.end(), assignment.gpu) == 0)
      Check(Error(absl::StatusCode::kNotFound, "its --gpus leave out GPU ", assignment.gpu));
    return assignment.gpu;
  }
  if (!own.gpu.devices) {
    for (const Gpu* gpu : Checked(DiscoverGpus())) allowed.push_back(gpu->index());
  }
  return allowed.at(assignment.gpu % allowed.size());
}

WorkerOptions TrialOptions(const WorkerOptions& own, const Assignment& assignment, int gpu) {
  WorkerOptions options = WithFreePorts(own);
  options.name = TrialWorkerName(assignment.trial, assignment.agent);
  options.timeout = absl::Seconds(assignment.timeout_seconds);
  options.ops.clear();
  options.plugins.clear();
  options.run_tasks = false;
  options.gpu = {gpu < 0 ? std::vector<int>() : std::vector{gpu}, assignment.allow_staging};

  if (!assignment.transport.empty())
    options.transport = Checked(ParseTransport(assignment.transport));
  if (!assignment.interface.empty()) options.data_interface = assignment.interface;
  if (assignment.encrypt >= 0) options.encrypt = assignment.encrypt != 0;
  RdmaOptions& rdma = options.rdma;
  if (!assignment.rdma_devices.empty()) rdma.devices = assignment.rdma_devices;
  if (assignment.rdma_rails >= 0) rdma.rails = assignment.rdma_rails;
  if (assignment.rdma_gid_index >= 0) rdma.gid_index = assignment.rdma_gid_index;
  if (assignment.rdma_service_level >= 0) rdma.service_level = assignment.rdma_service_level;
  if (assignment.rdma_traffic_class >= 0) rdma.traffic_class = assignment.rdma_traffic_class;
  if (assignment.rdma_bind_progress) rdma.bind_progress = true;
  return options;
}

std::vector<Pass> PassesOf(const Assignment& assignment) {
  std::vector<Pass> passes = {{0, Coverage::kEveryByte, 0},
                              {1, Coverage::kStamps, assignment.seconds / 10}};
  for (int i = 0; i < assignment.repeats; ++i)
    passes.push_back({2 + i, Coverage::kStamps, assignment.seconds / assignment.repeats, true});
  return passes;
}

void CheckMemory(const Assignment& assignment) {
  double needed = 0;
  for (const Flow& flow : assignment.flows)
    needed += static_cast<double>(BufferBytes(flow, flow.caller() == assignment.agent));
  if (needed / 0x1p20 <= FreeMib()) return;
  Check(absl::ResourceExhaustedError(
      "its buffers would not fit its free memory; lower the size or --window"));
}

void Measure(const WorkerOptions& own, const Assignment& assignment, const std::stop_token& cancel,
             AgentResult& outcome) {
  CheckMemory(assignment);
  const int gpu = ChooseGpu(own, assignment);
  std::vector<std::unique_ptr<FlowEndpoint>> ends;
  ends.reserve(assignment.flows.size());
  for (const Flow& flow : assignment.flows)
    ends.push_back(FlowEndpoint::Make(flow, assignment, gpu));

  const PeakMemoryGrowth growth;
  WorkerOptions options = TrialOptions(own, assignment, gpu);
  options.cancel = cancel;
  Worker worker = Checked(Worker::Start(options));
  const std::stop_callback stop(cancel, [&] { worker.Stop(); });
  Session session =
      Checked(worker.Join(assignment.trial, {.wait_for = {{assignment.trial, assignment.agents}},
                                             .create = {.lease = absl::Seconds(1)}}));
  outcome.joined = true;
  for (const auto& end : ends) end->Attach(session);

  for (const Pass& pass : PassesOf(assignment)) {
    Check(session.Barrier("pass"));
    const double cpu_before = OwnCpuSeconds();
    std::vector<Coroutine> coroutines;
    coroutines.reserve(ends.size());
    for (const auto& end : ends) coroutines.push_back(end->Run(pass));
    Coroutine::RunAll(std::move(coroutines));
    if (pass.is_timed) outcome.cpu_seconds += OwnCpuSeconds() - cpu_before;
  }
  for (const auto& end : ends) outcome.ends.push_back(end->Result());
  outcome.extra_mib = growth.mib();
  Check(session.Barrier("pass"));
}

nlohmann::json Answer(const WorkerOptions& own, std::string_view request,
                      const std::stop_token& cancel) {
  if (request.empty()) return GetHostInfo(own.master);
  AgentResult outcome;
  try {
    Measure(own, nlohmann::json::parse(request).get<Assignment>(), cancel, outcome);
  } catch (const StatusError& error) {
    outcome.code = error.code();
    outcome.error = error.what();
  }
  return outcome;
}

}  // namespace

WorkerOptions WithFreePorts(WorkerOptions options) {
  for (std::string* address : {&options.listen, &options.advertise}) {
    const std::string host = HostPort::Parse(address->substr(0, address->find(":%port%")), 0, "")
                                 .value_or(HostPort())
                                 .host;
    *address = host.empty() ? "" : HostPort{host, 0}.ToString();
  }
  options.metrics.clear();
  return options;
}

HostInfo GetHostInfo(const std::string& master) {
  std::error_code ignored;
  HostInfo host_info{HostName(),
                     ReadLine("/proc/sys/kernel/random/boot_id"),
                     std::filesystem::read_symlink("/proc/thread-self/ns/net", ignored),
                     FreeMib(),
                     {}};
  for (const RdmaPort& port : ListRdmaPorts()) {
    if (port.active()) host_info.nics.push_back({port.name()});
  }
  const absl::StatusOr<NetworkInterface> route =
      RouteTo(HostPort::Parse(master, kDefaultMasterPort).value_or(HostPort()).host);
  const bool on_loopback = route.ok() && IsLoopback(route->address);
  std::map<std::string, std::string> addresses;
  for (const NetworkInterface& interface : ListInterfaces()) {
    if (IsLoopback(interface.address) == on_loopback &&
        !absl::StartsWith(interface.address, "fe80"))
      addresses.emplace(interface.name, interface.address);
  }
  for (const auto& [name, address] : addresses) host_info.nics.push_back({name, address});
  return host_info;
}

Op AgentOp(WorkerOptions options) {
  const auto kernel = [own = std::move(options)](OpContext& context) {
    const Tensor& request = context.inputs()[0];
    const std::string answer = ToText(
        Answer(own, {request.data<char>(), request.view().byte_size()}, context.cancelled()));
    return context.CopyOutput(0, {answer.data(), DType::kUInt8, {std::ssize(answer)}}, nullptr);
  };
  return {.name = kAgentOp, .inputs = {"uint8"}, .outputs = {"uint8"}, .kernel = kernel};
}

}  // namespace tensorferry::bench
