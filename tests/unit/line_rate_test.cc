// What test-cluster concludes, from made-up hosts and figures.

#include <fstream>

#include "absl/cleanup/cleanup.h"

#include "dataplane/hardware/pci_topology.h"
#include "gmock/gmock.h"
#include "tests/fabric/line_rate/pairing.h"
#include "tests/fabric/line_rate/table.h"

namespace tensorferry::fabric {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Two sound hosts with 400 Gbit/s cards and a GPU beside each, on which we reach a half.
class LineRateTest : public testing::Test {
 protected:
  LineRateTest() {
    const PcieFacts gen5{.gigabits = 504, .capable_gigabits = 504};
    const CardFacts card{
        .name = "mlx5_0:1", .gigabits = 400, .mtu = 4096, .pcie = gen5, .gpu_distances = {0}};
    m_.hosts = {HostFacts{.name = "a", .cores = 8, .cards = {card}, .gpus = {gen5}},
                HostFacts{.name = "b", .cores = 8, .cards = {card}, .gpus = {gen5}}};
  }

  HostFacts& host() { return m_.hosts[1]; }
  CardFacts& card() { return host().cards[0]; }

  std::vector<std::string> Labels() const {
    std::vector<std::string> labels;
    for (const Cause& cause : LikelyCauses(m_)) labels.push_back(cause.label);
    return labels;
  }
  std::string Detail() const { return LikelyCauses(m_).at(0).detail; }

  Measurement m_{.hosts = {},
                 .op = "read",
                 .bytes = 16 << 20,
                 .transport = "rdma",
                 .gpu_path = "gpudirect",
                 .gigabits = 200};
};

TEST_F(LineRateTest, IsTheSlowerEndsPortsCappedByPcie) {
  EXPECT_EQ(LineRate(m_), 400);
  card().pcie.gigabits = 0;  // Unknown, as for a virtual function.
  EXPECT_EQ(LineRate(m_), 400);
  card().pcie.gigabits = 252;
  EXPECT_EQ(LineRate(m_), 252);
  for (HostFacts& each : m_.hosts) each.cards.push_back(m_.hosts[0].cards[0]);
  EXPECT_EQ(LineRate(m_), 652);
  m_.gpu = 0;
  EXPECT_EQ(LineRate(m_), 504);
}

TEST_F(LineRateTest, GoalNeedsNoCauseAndAMissAlwaysHasOne) {
  m_.gigabits = 379;
  EXPECT_THAT(Labels(), ElementsAre("unknown"));
  m_.gigabits = 380;
  card().pcie.iommu = true;
  EXPECT_THAT(Labels(), IsEmpty());
}

TEST_F(LineRateTest, WrongPathIsTheOnlyCauseAtAnySpeed) {
  card().mtu = 1024;
  m_.gigabits = 400;
  m_.fallback_reason = "no peermem";
  m_.gpu_path = "staged";
  EXPECT_THAT(Labels(), IsEmpty());  // This is host memory.
  m_.gpu = 0;
  EXPECT_THAT(Labels(), ElementsAre("staged"));
  EXPECT_THAT(Detail(), HasSubstr("no peermem"));
  m_.transport = "tcp";
  EXPECT_THAT(Labels(), ElementsAre("fell back to TCP"));
  m_.transport = "shm";
  EXPECT_THAT(Labels(), ElementsAre("one host"));
  m_.error = "no probe came through";
  EXPECT_EQ(Detail(), m_.error);
}

TEST_F(LineRateTest, EmulatedCardNeverReachesTheGoal) {
  card().emulated = true;
  m_.gigabits = 400;
  EXPECT_THAT(Labels(), ElementsAre("emulated card"));
}

TEST_F(LineRateTest, IbReadBwTellsTheHardwareFromUs) {
  card().mtu = 1024;
  host().cores = 1;
  EXPECT_THAT(Labels(), ElementsAre("few cores", "small MTU"));
  m_.ib_read_bw = 205;
  EXPECT_THAT(Labels(), ElementsAre("fabric or host", "small MTU"));
  m_.ib_read_bw = 300;
  EXPECT_THAT(Labels(), ElementsAre("few cores", "small MTU"));
  m_.ib_read_bw = 390;
  EXPECT_THAT(Labels(), ElementsAre("few cores"));
  host().cores = 4;
  EXPECT_THAT(Labels(), ElementsAre("Tensorferry"));
  m_.gigabits = 375;  // Close to a figure that reaches the goal.
  EXPECT_THAT(Labels(), ElementsAre("Tensorferry"));
}

TEST_F(LineRateTest, PcieIsBlamedOnlyWhereItHoldsThePortBack) {
  card().pcie.gigabits = 252;
  EXPECT_THAT(Labels(), ElementsAre("degraded PCIe link"));
  EXPECT_THAT(Detail(), HasSubstr("mlx5_0:1 of b to the CPU carries 252"));
  card().pcie.capable_gigabits = 252;
  EXPECT_THAT(Labels(), ElementsAre("PCIe is the limit"));
  card().pcie.capable_gigabits = 504;
  card().gigabits = 100;
  m_.gigabits = 50;
  EXPECT_THAT(Labels(), ElementsAre("unknown"));
}

TEST_F(LineRateTest, GpusPlaceCountsUnlessHostMemoryIsAsSlow) {
  host().gpus[0].acs = true;
  EXPECT_THAT(Labels(), ElementsAre("unknown"));
  m_.gpu = 0;
  m_.in_host_memory = 390;
  EXPECT_THAT(Labels(), ElementsAre("ACS"));
  card().gpu_distances = {static_cast<int>(PciDistance::kAcrossNumaNodes)};
  host().gpus[0].gigabits = 252;
  EXPECT_THAT(Labels(), ElementsAre("GPU far from the card", "degraded PCIe link"));
  m_.in_host_memory = 210;
  EXPECT_THAT(Labels(), ElementsAre("unknown"));
}

TEST_F(LineRateTest, EachOtherPieceOfEvidenceIsNamed) {
  card().errors = {{"packet_seq_err", 7}};
  EXPECT_THAT(Detail(), HasSubstr("mlx5_0:1 of b rose: packet_seq_err by 7"));
  host().locked_memory = 1 << 30;
  EXPECT_THAT(Detail(), HasSubstr("b may lock 1 GiB"));
  card().far_from_cores = card().pcie.iommu = true;
  m_.spread = 0.3;
  m_.at_largest_size = 390;
  EXPECT_THAT(Labels(), ElementsAre("small messages", "locked-memory limit", "errors or congestion",
                                    "far NUMA node", "IOMMU", "unsteady"));
}

TEST_F(LineRateTest, TableRoundsSharesDownAndExplainsEachCauseOnce) {
  card().mtu = 1024;
  Measurement good = m_;
  good.gigabits = 388;
  good.ib_read_bw = 392;
  m_.gigabits = 379.9;
  EXPECT_THAT(
      FormatRows("c", {good, m_, m_}),
      testing::MatchesRegex(
          R"(\| c \| host \| read 16 MiB \| 400.0 \| 388.0 \| 97% \| 392.0 \| 98% \| 98% \| none.*)"
          R"(\| 379.9 \| 94% \| - \| - \| - \| small MTU \|.- \*\*small MTU\*\*[^*]*)"));
}

TEST(CardPairing, GoesByNameAndThenByOrderAndTakesTheNearestGpu) {
  const std::vector<CardPair> pairs =
      PairCards({HostFacts{.name = "a", .cards = {{"p"}, {"q"}, {"r"}}},
                 HostFacts{.name = "b", .cards = {{"q"}, {"z"}}}});
  ASSERT_EQ(pairs.size(), 2);
  EXPECT_EQ(pairs[0][0].name + pairs[0][1].name + pairs[1][0].name + pairs[1][1].name, "qqpz");
  const CardFacts card{.name = "p", .gpu_distances = {0, 1, 0}};
  EXPECT_EQ(NearestGpu({card, {.name = "p", .gpu_distances = {3, 0}}}), 1);
  EXPECT_EQ(NearestGpu({card, {.name = "p"}}), std::nullopt);
}

TEST(HostFacts, ComeFromSysfs) {
  namespace fs = std::filesystem;
  const fs::path sys = testing::TempDir() + "line-rate-" + std::to_string(getpid());
  const absl::Cleanup remove = [&] { fs::remove_all(sys); };
  const auto write = [](const fs::path& file, const std::string& text) {
    fs::create_directories(file.parent_path());
    std::ofstream(file) << text;
  };
  const auto add = [&](const fs::path& device, const char* speed, const char* width) {
    write(device / "config", "");
    write(device / "max_link_speed", "32.0 GT/s PCIe\n");
    write(device / "max_link_width", "16\n");
    write(device / "current_link_speed", speed);
    write(device / "current_link_width", width);
    return device;
  };
  const fs::path root = add(sys / "devices/pci0000:10/0000:10:01.0", "16.0 GT/s PCIe\n", "16\n");
  const fs::path nic = add(add(root / "0000:11:00.0", "Unknown\n", "0\n") / "0000:12:00.0",
                           "32.0 GT/s PCIe\n", "16\n");
  const fs::path gpu = add(root / "0000:11:01.0", "2.5 GT/s PCIe\n", "8\n");
  // One capability at 0x100 leads to ACS at 0x140, with requests redirected.
  std::string config(4096, '\0');
  config.replace(0x100, 4, "\x01\x00\x01\x14", 4).replace(0x140, 7, "\x0d\0\x01\0\x5f\0\x04", 7);
  write(nic.parent_path() / "config", config);
  write(root / "config", config);  // Traffic that gets there is at the CPU anyway.
  write(nic / "iommu_group/type", "DMA-FQ\n");
  write(nic / "local_cpulist", "1020-1022,1023\n");
  write(gpu / "iommu_group/type", "identity\n");
  const fs::path device = sys / "class/infiniband/made_up_0";
  write(device / "ports/1/counters/symbol_error", "0\n");
  write(device / "ports/1/hw_counters/packet_seq_err", "12\n");
  fs::create_directory_symlink(nic, device / "device");
  fs::create_directories(sys / "bus/pci/devices");
  fs::create_directory_symlink(gpu, sys / "bus/pci/devices/0000:11:01.0");

  std::vector<RdmaPort> ports(2);
  ports[0].device = "made_up_0";
  ports[0].state = "ACTIVE";
  const HostFacts host = HostFacts::Read(ports, {"0000:11:01.0"}, sys);
  ASSERT_EQ(host.cards.size(), 1);
  const CardFacts& card = host.cards[0];
  EXPECT_NEAR(card.pcie.gigabits, 252, 1);
  EXPECT_NEAR(card.pcie.capable_gigabits, 504, 1);
  EXPECT_TRUE(card.pcie.acs && card.pcie.iommu && card.far_from_cores && !card.emulated);
  EXPECT_THAT(card.errors, ElementsAre(testing::Pair("packet_seq_err", 12)));
  EXPECT_NEAR(host.gpus.at(0).gigabits, 252, 1);  // Its lanes count, and not its idle speed.
  EXPECT_FALSE(host.gpus[0].acs || host.gpus[0].iommu);
}

}  // namespace
}  // namespace tensorferry::fabric
