// `doctor`: what this host can do, and how to get the rest.

#include <algorithm>

#include "absl/strings/str_format.h"

#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"
#include "dataplane/transport/backend.h"
#include "perf/bench/driver/agent_group.h"

namespace tensorferry {
namespace {

using Findings = std::vector<Finding>;

// Moves a tensor between two workers in this process, by way of a GPU if there is one.
absl::StatusOr<Path> TryTransport(WorkerOptions options, Transport transport) {
  const MasterOptions own = bench::PrivateMasterOptions();
  FERRY_ASSIGN_OR_RETURN(const Master master, Master::Start(own));
  options.credentials = own.credentials;  // A cluster's certificate need not be for loopback.
  options.master = master.address();
  options.transport = transport;
  std::vector<Worker> workers;
  std::vector<Session> sessions;
  for (const char* name : {"doctor/0", "doctor/1"}) {
    options.name = name;
    FERRY_ASSIGN_OR_RETURN(Worker worker, Worker::Start(options));
    FERRY_ASSIGN_OR_RETURN(Session session, workers.emplace_back(std::move(worker)).Join("doctor"));
    sessions.push_back(std::move(session));
  }
  const std::vector<int32_t> values(1 << 18, 0x01020304);
  FERRY_ASSIGN_OR_RETURN(const Path path, sessions[0].PathTo("doctor/1"));
  std::vector<std::string> stops = {"cpu"};
  if (path.gpu != GpuPath::kNone) stops = {"cpu", "gpu", "gpu", "cpu"};
  Tensor tensor(TensorView(values.data(), {std::ssize(values)}), nullptr);
  for (const std::string& device : stops) {
    const Tensor source = tensor;
    const Future<void> sent = sessions[0].Send("x", source.view(), {.to = "doctor/1"});
    FERRY_ASSIGN_OR_RETURN(const Message message,
                           sessions[1].Recv("x", {.source = "doctor/0", .device = device}).Wait());
    tensor = message.tensor;
  }
  if (!std::equal(values.begin(), values.end(), tensor.data<int32_t>())) {
    return absl::DataLossError("wrong bytes arrived");
  }
  return sessions[0].PathTo("doctor/1");
}

std::string DescribeForHost(const Path& path) {
  const std::string name(NameOf(path.transport));
  return path.transport == Transport::kRdma ? name + " on " + path.interface : name;
}

std::string DescribeForGpu(const Path& path) {
  const std::string name(NameOf(path.gpu));
  return path.gpu_fallback_reason.empty() ? name : name + " (" + path.gpu_fallback_reason + ")";
}

// Returns whether any transport works.
bool CheckPaths(const WorkerOptions& options, Findings& findings) {
  std::map<Transport, Path> working;
  for (Transport transport : {Transport::kShm, Transport::kRdma, Transport::kTcp}) {
    const absl::StatusOr<Path> path = TryTransport(options, transport);
    if (path.ok()) working[transport] = *path;
    findings.push_back(
        {"Trial", absl::StrCat(Absl(NameOf(transport)),
                               path.ok() ? " works" : " fails: ", path.status().message())});
  }
  for (const auto& [memory, describe] :
       {std::pair("host", &DescribeForHost), std::pair("GPU", &DescribeForGpu)}) {
    for (const auto& [where, fastest] : {std::pair("same host", Transport::kShm),
                                         std::pair("to a host like this one", Transport::kRdma)}) {
      const auto found = working.lower_bound(fastest);
      findings.push_back({"Path", absl::StrCat(memory, " memory, ", where, ": ",
                                               found == working.end() ? "nothing works"
                                                                      : describe(found->second))});
    }
  }
  return !working.empty();
}

}  // namespace

absl::Status RunDoctor(const std::string& root, const WorkerOptions& options, Console& console) {
  if (std::error_code error; !std::filesystem::is_directory(root, error)) {
    return Invalid(Quoted(root), " is not a folder");
  }
  const HostSurvey host = HostSurvey::Read(root, options.rdma.gid_index);
  Findings findings;
  const std::span<const RegisteredBackend> backends = RegisteredBackends();
  // Networks first, and then what serves only this host.
  for (auto backend = backends.rbegin(); backend != backends.rend(); ++backend) {
    if (backend->factory.diagnose != nullptr) backend->factory.diagnose(host, findings);
  }
  const bool usable = CheckPaths(options, findings);

  std::string text;
  Json list = Json::array();
  for (const auto& [topic, fact, remedy] : findings) {
    absl::StrAppendFormat(&text, "%s%-14s %s", text.empty() ? "" : "\n", topic, Printable(fact));
    if (!remedy.empty()) absl::StrAppendFormat(&text, "\n%-14s -> %s", "", remedy);
    list.push_back({{"topic", topic}, {"fact", fact}, {"remedy", NullIfEmpty(remedy)}});
  }
  console.Report(text, {{"findings", list}});
  return usable ? absl::OkStatus() : absl::UnavailableError("no transport works on this host");
}

}  // namespace tensorferry
