#include "base/config/launch.h"

#include <unistd.h>

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr char kLoopback[] = "127.0.0.1";
constexpr char kPmiRank[] = "PMI_RANK";  // MPICH's and Intel MPI's.
constexpr char kSlurmRank[] = "SLURM_PROCID";
constexpr char kPodIndex[] = "JOB_COMPLETION_INDEX";

struct Launcher {
  const char* rank;
  const char* local_rank;
  const char* world_size;
  const char* local_size;
};

// The innermost comes first: torchrun may run under the others, and mpirun under Slurm.
constexpr std::array<Launcher, 5> kLaunchers = {{
    {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {kPmiRank, "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"},
    {kSlurmRank, "SLURM_LOCALID", "SLURM_NTASKS", ""},
    {kPodIndex, "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
}};

// Slurm's `gpu[03-05,9]-ib,login` starts with gpu03-ib.
std::string FirstNode(std::string_view nodes) {
  std::string first;
  for (size_t at = 0; at < nodes.size() && nodes[at] != ','; ++at) {
    if (nodes[at] != '[') {
      first += nodes[at];
      continue;
    }
    first += nodes.substr(at + 1, nodes.find_first_of("-,]", at) - at - 1);
    at = std::min(nodes.find(']', at), nodes.size());
  }
  return first;
}

// The address at which other hosts reach `host`. On `host` itself the name often resolves to
// 127.0.1.1, which its workers would then advertise.
std::string AsOthersReach(const std::string& host) {
  const absl::StatusOr<HostPort> resolved = Resolve({host, 0});
  if (!resolved.ok() || !IsLoopback(resolved->host)) return host;
  const absl::StatusOr<NetworkInterface> default_route = RouteTo("192.0.2.1");
  if (default_route.ok()) return default_route->address;
  for (const NetworkInterface& interface : ListInterfaces()) {  // A closed network has none.
    const std::string& address = interface.address;
    if (!IsLoopback(address) && !absl::StartsWith(address, "fe80")) return address;
  }
  return host;
}

}  // namespace

Launch::Environment Launch::OwnEnvironment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    variables.insert(absl::StrSplit(*entry, absl::MaxSplits('=', 1)));
  }
  return variables;
}

std::string Launch::Text(const std::string& name) const {
  const auto found = variables_.find(name);
  return found == variables_.end() ? "" : std::string(absl::StripAsciiWhitespace(found->second));
}

absl::StatusOr<std::optional<int>> Launch::Number(const std::string& name) const {
  const std::string text = Text(name);
  if (text.empty()) return std::nullopt;
  int number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= 0) return number;
  return Invalid(name, "=", Quoted(text), " is not a whole number");
}

absl::StatusOr<std::optional<Launch>> Launch::Read(Environment variables) {
  Launch launch;
  launch.variables_ = std::move(variables);
  for (const Launcher& launcher : kLaunchers) {
    FERRY_ASSIGN_OR_RETURN(const std::optional<int> rank, launch.Number(launcher.rank));
    if (!rank) continue;
    FERRY_ASSIGN_OR_RETURN(const std::optional<int> local_rank, launch.Number(launcher.local_rank));
    if (!local_rank && launcher.rank == std::string_view(kPmiRank)) continue;  // srun sets it too.
    FERRY_ASSIGN_OR_RETURN(const std::optional<int> local_size, launch.Number(launcher.local_size));
    FERRY_ASSIGN_OR_RETURN(launch.world_size_, launch.Number(launcher.world_size));
    launch.rank_variable_ = launcher.rank;
    launch.rank_ = *rank;
    launch.on_one_host_ = launch.world_size_ == local_size.value_or(1);
    launch.on_several_hosts_ = local_size && launch.world_size_ > *local_size;
    if (launch.rank_variable_ == kSlurmRank) FERRY_RETURN_IF_ERROR(launch.ReadSlurmStep());
    launch.local_rank_ = local_rank ? local_rank : launch.InferLocalRank(local_size);
    return launch;
  }
  return std::nullopt;
}

absl::Status Launch::ReadSlurmStep() {
  const std::string nodes = Text("SLURM_STEP_NUM_NODES");
  on_one_host_ = (nodes.empty() ? Text("SLURM_NNODES") : nodes) == "1";
  on_several_hosts_ = !nodes.empty() && !on_one_host_;
  FERRY_ASSIGN_OR_RETURN(const std::optional<int> tasks, Number("SLURM_STEP_NUM_TASKS"));
  // A batch script is told how many tasks its job has, but is no step and runs alone.
  const bool is_script = !Text("SLURM_JOB_ID").empty() && Text("SLURM_STEP_NODELIST").empty();
  if (tasks || (is_script && rank_ == 0)) world_size_ = tasks.value_or(1);
  return absl::OkStatus();
}

std::optional<int> Launch::InferLocalRank(std::optional<int> local_size) const {
  if (local_size == 1) return 0;
  const auto number = [this](const char* name) { return Number(name).value_or(std::nullopt); };
  // Scripts often copy only the rank from the launcher that runs them. If that one's rank differs,
  // its local rank is that of a parent process, which several ranks may share.
  for (const Launcher& outer : kLaunchers) {
    const std::optional<int> local_rank = number(outer.local_rank);
    if (local_rank && number(outer.rank) == rank_) return local_rank;
  }
  const std::string first_host = Text("MASTER_ADDR");
  const bool hints_at_one_host =
      first_host == "localhost" || IsLoopback(first_host) || number("SLURM_NNODES") == 1;
  if (on_one_host_ || (hints_at_one_host && !on_several_hosts_)) return rank_;
  if (number(kPodIndex) == rank_) return 0;  // Each index has a pod, with GPUs of its own.
  // Rank 0 of a known group fails with the others, or it would wait for them until its timeout.
  if (rank_ == 0 && !world_size_) return 0;
  return std::nullopt;
}

absl::StatusOr<std::string> Launch::FirstHost(const std::string& own_host) const {
  std::string named = Text("MASTER_ADDR");
  if (on_one_host_ || named == "localhost") return kLoopback;
  if (!named.empty()) return named;
  // Under mpirun, the step is that of its daemons, and leaves out its own host.
  std::string nodes = rank_variable_ == kSlurmRank ? Text("SLURM_STEP_NODELIST") : "";
  if (nodes.empty()) nodes = Text("SLURM_JOB_NODELIST");
  if (!nodes.empty()) return FirstNode(nodes);
  if (rank_variable_ != kPodIndex) {
    return Invalid(
        "the launcher does not name the host of rank 0; set MASTER_ADDR to it, or name a master");
  }
  // Pods are called JOB-INDEX, under the subdomain of the Job's headless Service.
  std::string host = own_host.empty() ? FullHostName() : own_host;
  const std::string index = absl::StrCat("-", rank_);
  const size_t dot = host.find('.');
  if (dot == std::string::npos || !absl::EndsWith(host.substr(0, dot), index)) {
    return Invalid("the pods have no subdomain; give them a headless Service, or name a master");
  }
  return host.replace(dot - index.size(), index.size(), "-0");
}

absl::StatusOr<HostPort> Launch::FirstRank(const std::string& own_host) const {
  FERRY_ASSIGN_OR_RETURN(std::string host, FirstHost(own_host));
  FERRY_ASSIGN_OR_RETURN(const std::optional<int> port, Number("TENSORFERRY_LAUNCH_PORT"));
  const bool taken = Text("MASTER_PORT") == absl::StrCat(kDefaultMasterPort);
  return HostPort{std::move(host), port > 0 ? *port : kDefaultMasterPort + (taken ? 1 : 0)};
}

// Some launchers give MASTER_ADDR=localhost to rank 0, and its real name to the others.
bool Launch::MustOpenToOtherHosts(bool has_credentials) const {
  if (on_several_hosts_) return true;
  if (on_one_host_ || world_size_.value_or(1) == 1) return false;
  // Kubeflow is such a launcher, and does not say how many ranks a pod has. This is only a guess,
  // so it opens the master only if credentials protect it.
  if (has_credentials && !Text("KUBERNETES_SERVICE_HOST").empty()) return true;
  if (rank_ == 0) {
    Log(LogLevel::kWarning,
        "MASTER_ADDR is a loopback address, so ranks on other hosts cannot reach the master; set "
        "it to this host's address, or if all ranks are here, set LOCAL_WORLD_SIZE to their "
        "number");
  }
  return false;
}

absl::StatusOr<Launch::OwnMaster> Launch::PlaceMaster(const Credentials& credentials,
                                                      bool insecure) const {
  FERRY_ASSIGN_OR_RETURN(HostPort first, FirstRank());
  const bool has_credentials =
      !credentials.token.empty() || !credentials.token_file.empty() || credentials.tls.mutual;
  if (first.host == kLoopback && !MustOpenToOtherHosts(has_credentials)) {
    return OwnMaster{first.ToString(), first.ToString()};
  }
  if (!has_credentials && !insecure) {
    return Invalid(
        "the ranks are on several hosts; give them one TENSORFERRY_TOKEN, or if their network is "
        "trusted, set TENSORFERRY_INSECURE=1 (the same as --insecure or insecure=True)");
  }
  first.host = AsOthersReach(first.host);
  const HostPort everywhere{absl::StrContains(first.host, ':') ? "::" : "0.0.0.0", first.port};
  return OwnMaster{first.ToString(), everywhere.ToString()};
}

}  // namespace tensorferry
