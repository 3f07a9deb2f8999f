#include "tests/fabric/program/ib_read_bw.h"

#include <cmath>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

#include "base/clock.h"
#include "base/status.h"
#include "perf/common/checked.h"
#include "tests/fabric/remote/hosts.h"
#include "tests/support/reserved_port.h"

namespace tensorferry::fabric {
namespace {

constexpr absl::Duration kSetUpTime = absl::Seconds(30);

// Its server takes one connection and its client dials once, so neither trying nor binding will do.
bool IsListening(int port) {
  const std::string entry = absl::StrFormat("0:%04X 0", port);  // On all addresses, with no peer.
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream file(table);
    for (std::string line; std::getline(file, line);) {
      if (absl::StrContains(line, entry) && absl::StrContains(line, ":0000 0A ")) return true;
    }
  }
  return false;
}

absl::StatusOr<Program> IbReadBwOn(int index, const HostFacts& host, const CardFacts& card,
                                   std::optional<int> gpu, std::vector<std::string> flags) {
  const std::string help =
      StartOnHost(index, {"ib_read_bw", {"--help"}})->Finish(kSetUpTime).output;
  if (help.empty()) return Invalid("it is not installed on ", host.name, " (the package perftest)");
  if (gpu) {
    if (!absl::StrContains(help, "--use_cuda"))
      return Invalid("on ", host.name, " it was built without CUDA");
    flags.push_back(absl::StrCat("--use_cuda=", *gpu));
    if (!host.peermem && absl::StrContains(help, "--use_cuda_dmabuf"))
      flags.emplace_back("--use_cuda_dmabuf");
  }
  const std::vector<std::string> port = absl::StrSplit(card.name, ':');
  flags.insert(flags.end(), {"--ib-dev=" + port[0], "--ib-port=" + port[1]});
  const RdmaOptions rdma = WorkerOptions().rdma;
  for (const auto& [flag, value] :
       {std::pair("--gid-index=", rdma.gid_index), std::pair("--sl=", rdma.service_level),
        std::pair("--tclass=", rdma.traffic_class)}) {
    if (value) flags.push_back(absl::StrCat(flag, *value));
  }
  return Program{"ib_read_bw", flags, {}, port[0]};
}

}  // namespace

absl::StatusOr<double> RunIbReadBw(const TwoHosts& hosts, const CardPair& cards,
                                   std::optional<int> gpu, uint64_t bytes, double seconds) {
  const absl::Duration duration = absl::Seconds(std::ceil(seconds) + 2);  // With its margins.
  const ReservedPort reserved("0.0.0.0");
  const int port = reserved.port();
  const std::vector<std::string> flags = {
      absl::StrCat("--port=", port),
      absl::StrCat("--size=", bytes),
      absl::StrCat("--tx-depth=", kWindow),
      "--cq-mod=1",
      absl::StrCat("--duration=", absl::ToInt64Seconds(duration)),
      "--margin=1",
      "--CPU-freq",
      "--report_gbits",
      "--output=bandwidth"};
  FERRY_ASSIGN_OR_RETURN(const Program serving, IbReadBwOn(0, hosts[0], cards[0], gpu, flags));
  FERRY_ASSIGN_OR_RETURN(Program reading, IbReadBwOn(1, hosts[1], cards[1], gpu, flags));
  reading.arguments.push_back(*FirstHost());

  const auto server = StartOnHost(0, serving);
  const WaitLimit limit{After(kSetUpTime)};
  while (!IsListening(port)) {
    if (!limit.Pause(std::chrono::milliseconds(20))) return Invalid("its server did not start");
  }
  const TestProcess::Ending ending = StartOnHost(1, reading)->Finish(duration + kSetUpTime);
  const std::vector<std::string> lines =
      absl::StrSplit(ending.output, '\n', absl::SkipWhitespace());
  for (double gigabits = 0; const std::string& line : lines) {
    if (ending.status == 0 && absl::SimpleAtod(line, &gigabits) && gigabits > 0) return gigabits;
  }
  return Invalid("it ", ending.Describe(), " on ", cards[0].name);
}

}  // namespace tensorferry::fabric
