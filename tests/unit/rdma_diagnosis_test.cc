// What `doctor` makes of made-up hosts.

#include "dataplane/backends/ucx/rdma/diagnosis.h"
#include "tests/support/made_up_host.h"
#include "tests/support/matchers.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

// Each as "FACT -> REMEDY".
std::vector<std::string> LinesOn(const std::string& topic, const std::vector<Finding>& findings) {
  std::vector<std::string> lines;
  for (const Finding& finding : findings) {
    if (finding.topic == topic)
      lines.push_back(finding.fact + (finding.remedy.empty() ? "" : " -> " + finding.remedy));
  }
  return lines;
}

std::vector<std::string> Diagnosed(const std::string& topic, const HostSurvey& host) {
  std::vector<Finding> findings;
  DiagnoseRdma(host, findings);
  return LinesOn(topic, findings);
}

TEST(RdmaDiagnosis, OthersCardsInAPodNeedARemedyOnlyIfItHasNoneOfItsOwn) {
  MadeUpHost pod;
  pod.AddRoce({.name = "mlx5_0", .has_device_node = false}, 0);
  EXPECT_THAT(Diagnosed("RDMA", HostSurvey::Read(pod.root())),
              ElementsAre(HasSubstr("mlx5_0:1 has no /dev/infiniband/uverbs0 -> `modprobe")));
  pod.AddRoce({"mlx5_1"}, 1);
  EXPECT_THAT(Diagnosed("RDMA", HostSurvey::Read(pod.root())),
              ElementsAre(EndsWith("uverbs0"), EndsWith("NUMA node 0")));
  EXPECT_THAT(Diagnosed("RDMA", HostSurvey::Read(pod.root(), /*gid_index=*/1)),
              testing::Contains(HasSubstr("link-local; give net_mlx5_1 an address")));
}

TEST(RdmaDiagnosis, PortsAreListedByFabric) {
  MadeUpHost host;
  host.AddInfiniBand({"mlx5_0"});
  host.AddInfiniBand({"mlx5_1"}, /*subnet_manager=*/9);
  host.AddInfiniBand({"mlx5_2"});
  host.AddInfiniBand({.name = "mlx5_3", .state = "1: DOWN"});
  host.AddRoce({"mlx5_4"}, 3);
  EXPECT_THAT(Diagnosed("Fabric", HostSurvey::Read(host.root())),
              ElementsAre(EndsWith("sm 0x1: mlx5_0:1, mlx5_2:1"), EndsWith("sm 0x9: mlx5_1:1"),
                          "RoCE 10.3.0.0/24: mlx5_4:1"));
}

TEST(RdmaDiagnosis, LockedMemoryNeedsARemedyOnlyIfItHoldsRdmaBack) {
  HostSurvey host;
  host.locked_memory_limit = 8 << 20;
  RdmaPort& port = host.ports.emplace_back();
  port.state = "DOWN";
  EXPECT_THAT(Diagnosed("Locked memory", host), ElementsAre("8 MiB"));
  port.state = "ACTIVE";
  EXPECT_THAT(Diagnosed("Locked memory", host), ElementsAre(HasSubstr("-> `ulimit -l")));
  host.locked_memory_limit = uint64_t{64} << 30;
  EXPECT_THAT(Diagnosed("Locked memory", host), ElementsAre("64 GiB"));
}

}  // namespace
}  // namespace tensorferry
