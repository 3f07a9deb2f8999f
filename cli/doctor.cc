// `doctor`: what this host can do, and how to get the rest.

#include <algorithm>

#include "absl/strings/str_format.h"

#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"
#include "dataplane/hardware/host_survey.h"
#include "dataplane/backends/ucx/features.h"
#include "dataplane/hardware/rdma_mtu.h"
#include "perf/bench/fleet.h"

namespace tensorferry {
namespace {

constexpr uint64_t kRoomySharedMemory = 32 << 20;
constexpr uint64_t kRoomySegments = 1024;
constexpr uint64_t kAsGoodAsUnlimited = uint64_t{1} << 50;

struct Finding {
  std::string topic;
  std::string fact;
  std::string remedy = {};  // Empty if nothing is wrong.
};

using Findings = std::vector<Finding>;

void CheckUcx(const UcxFeatures& ucx, const HostSurvey& host, Findings& findings) {
  constexpr char kHow[] = "; choose one with LD_LIBRARY_PATH or -DUCX_ROOT";
  Finding finding{"UCX", absl::StrCat(ucx.version, ucx.cuda ? ", with" : ", without", " CUDA",
                                      ucx.sees_unmapping ? "" : ", without memory events")};
  const auto active =
      std::count_if(host.ports.begin(), host.ports.end(), std::mem_fn(&RdmaPort::active));
  if (active > 0 && !host.gpus.empty() && !(ucx.cuda && ucx.several_rails)) {
    finding.remedy = absl::StrCat("GPUDirect needs UCX 1.16 or later, built with CUDA", kHow);
  } else if (active > 1 && !ucx.several_rails) {
    finding.remedy = absl::StrCat("UCX 1.16 or later would use several rails", kHow);
  } else if (active > 0 && !ucx.sees_unmapping) {
    finding.remedy =
        "every transfer registers its memory anew; unset UCX_MEM_EVENTS, or register buffers "
        "yourself";
  }
  findings.push_back(std::move(finding));
}

std::string RemedyFor(const RdmaPort& port, std::optional<int> mtu) {
  if (port.state == "INIT") return "start a subnet manager, such as opensm, on the fabric";
  if (!port.active())
    return "check its cable and switch port, and that its network interface is up";
  if (port.link_layer == "Ethernet" && mtu.value_or(4096) < 4096) {
    return "set an MTU of 4200 or more on its network interface and the switches";
  }
  return "";
}

void CheckRdma(const HostSurvey& host, Findings& findings) {
  if (host.ports.empty()) {
    findings.push_back(
        {"RDMA", "no device",
         "if this host has a card, install rdma-core; a container needs /dev/infiniband"});
  }
  for (const RdmaPort& port : host.ports) {
    const std::optional<int> mtu = host.is_this_host ? ActiveMtu(port) : std::nullopt;
    findings.push_back(
        {"RDMA",
         absl::StrFormat("%s %s, %g Gbit/s, %s, MTU %s, NUMA node %s", port.name(), port.state,
                         port.gigabits, port.link_layer, mtu ? absl::StrCat(*mtu) : "unknown",
                         port.numa_node >= 0 ? absl::StrCat(port.numa_node) : "unknown"),
         RemedyFor(port, mtu)});
  }
  if (!host.is_this_host) return;
  const std::optional<uint64_t> limit = LockedMemoryLimit();
  findings.push_back({"Locked memory", limit ? FormatByteSize(*limit) : "unlimited",
                      limit && !host.ports.empty()
                          ? "`ulimit -l unlimited`; in a container, add the capability IPC_LOCK"
                          : ""});
}

void CheckGpus(const HostSurvey& host, const UcxFeatures& ucx, Findings& findings) {
  if (host.gpus.empty()) return findings.push_back({"GPU", "none"});
  for (const PciGpu& gpu : host.gpus) {
    Finding& finding = findings.emplace_back(Finding{"GPU", gpu.pci_address});
    if (gpu.nearest_port.empty()) continue;
    absl::StrAppend(&finding.fact, ", nearest to ", gpu.nearest_port, " ", Describe(gpu.distance));
    if (gpu.distance >= PciDistance::kSameNumaNode)
      finding.remedy = "bring up a port on its PCI switch, if it has one";
  }
  if (host.gpu_driver.empty())
    return findings.push_back({"GPU driver", "not loaded", "install NVIDIA's driver"});
  findings.push_back({"GPU driver", host.gpu_driver});
  const bool dmabuf = host.dmabuf && ucx.dmabuf;
  findings.push_back({"GPUDirect",
                      host.peermem ? "peermem"
                      : dmabuf     ? "dmabuf"
                                   : "neither peermem nor dmabuf",
                      host.peermem || dmabuf ? ""
                                             : "`modprobe nvidia_peermem`, or use NVIDIA's open "
                                               "driver with Linux 5.12 and UCX 1.14 or later"});
}

void CheckSharedMemory(const HostSurvey& host, Findings& findings) {
  if (!host.shared_memory) return;
  const auto [bytes, segments] = *host.shared_memory;
  findings.push_back(
      {"Shared memory",
       absl::StrCat("System V, ",
                    bytes > kAsGoodAsUnlimited ? "any size" : "up to " + FormatByteSize(bytes),
                    " in ", segments, " segments"),
       bytes >= kRoomySharedMemory && segments >= kRoomySegments
           ? ""
           : "each pair of workers takes 2 MiB in 4 segments; raise kernel.shmmax, shmall and "
             "shmmni"});
}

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
  const HostSurvey host = HostSurvey::Read(root);
  const UcxFeatures ucx = QueryUcxFeatures();
  Findings findings;
  CheckUcx(ucx, host, findings);
  CheckRdma(host, findings);
  CheckGpus(host, ucx, findings);
  CheckSharedMemory(host, findings);
  const bool usable = CheckPaths(options, findings);

  std::string text;
  auto list = nlohmann::ordered_json::array();
  for (const auto& [topic, fact, remedy] : findings) {
    absl::StrAppendFormat(&text, "%s%-14s %s", text.empty() ? "" : "\n", topic, Printable(fact));
    if (!remedy.empty()) absl::StrAppendFormat(&text, "\n%-14s -> %s", "", remedy);
    list.push_back(
        {{"topic", topic},
         {"fact", fact},
         {"remedy", remedy.empty() ? nlohmann::ordered_json() : nlohmann::ordered_json(remedy)}});
  }
  console.Report(text, {{"findings", list}});
  return usable ? absl::OkStatus() : absl::UnavailableError("no transport works on this host");
}

}  // namespace tensorferry
