// Choosing ports from a made-up sysfs, and pinning a payload with a made-up transport.

#include "dataplane/hardware/rdma_ports.h"

#include <fstream>

#include "dataplane/transfer/payload_regions.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

// Eight fast cards over two NUMA nodes, and a slow one for storage.
class EightCardServer : public testing::Test {
 protected:
  EightCardServer() {
    for (int i = 0; i < 8; ++i)
      AddPort(absl::StrCat("mlx5_", i + 3), i / 4, "400 Gb/sec (4X NDR)",
              i == 4 ? "1: DOWN" : "4: ACTIVE");
    AddPort("mlx5_0", 1, "100 Gb/sec (4X EDR)", "4: ACTIVE");
  }
  ~EightCardServer() override { fs::remove_all(sysfs_); }

  absl::StatusOr<std::vector<std::string>> Choose(const std::vector<std::string>& wanted, int node,
                                                  const std::string& gpu = "") const {
    FERRY_ASSIGN_OR_RETURN(const auto ports,
                           ChooseRdmaPorts(ListRdmaPorts(sysfs_), wanted, node, gpu, sysfs_));
    std::vector<std::string> names(ports.size());
    std::transform(ports.begin(), ports.end(), names.begin(), std::mem_fn(&RdmaPort::name));
    return names;
  }

 private:
  void AddPort(const std::string& device, int node, const char* rate, const char* state) {
    const fs::path root = sysfs_ / "class/infiniband" / device;
    fs::create_directories(root / "ports/1");
    // Each card shares a PCI switch with a GPU, which is named after it.
    const fs::path pci_switch = sysfs_ / "devices" / ("pci0000:" + device) / "port/switch";
    fs::create_directories(pci_switch / "card");
    fs::create_directories(pci_switch / "gpu");
    fs::create_directories(sysfs_ / "bus/pci/devices");
    fs::create_directory_symlink(pci_switch / "card", root / "device");
    fs::create_directory_symlink(pci_switch / "gpu", sysfs_ / "bus/pci/devices" / ("by " + device));
    std::ofstream(pci_switch / "gpu/numa_node") << node << "\n";
    std::ofstream(root / "device/numa_node") << node << "\n";
    std::ofstream(root / "ports/1/rate") << rate << "\n";
    std::ofstream(root / "ports/1/state") << state << "\n";
    std::ofstream(root / "ports/1/link_layer") << "InfiniBand\n";
  }

  const fs::path sysfs_ = fs::temp_directory_path() / absl::StrCat("sysfs-", getpid());
};

TEST_F(EightCardServer, TakesTheFastestActivePortsOnItsOwnNode) {
  EXPECT_THAT(Must(Choose({}, 1)), ElementsAre("mlx5_8:1", "mlx5_9:1", "mlx5_10:1"));
  EXPECT_EQ(Must(Choose({}, 0)).front(), "mlx5_3:1");
  EXPECT_EQ(Must(Choose({}, 2)).size(), 7);
}

TEST_F(EightCardServer, TakesTheCardBesideItsGpuWhereverTheThreadRuns) {
  EXPECT_THAT(Must(Choose({}, 0, "by mlx5_9")), ElementsAre("mlx5_9:1"));
  for (const char* beside_a_dead_or_slow_card : {"by mlx5_7", "by mlx5_0"}) {
    EXPECT_THAT(Must(Choose({}, 0, beside_a_dead_or_slow_card)),
                ElementsAre("mlx5_8:1", "mlx5_9:1", "mlx5_10:1"));
  }
}

TEST_F(EightCardServer, NamedPortsWinAndWhatIsWrongIsSaid) {
  EXPECT_THAT(Must(Choose({"mlx5_0", "mlx5_3:1", "mlx5_7"}, 1)),
              ElementsAre("mlx5_0:1", "mlx5_3:1"));
  EXPECT_THAT(Choose({"mlx5_7"}, 0), Fails(kUnavailable, "mlx5_7:1 is DOWN"));
  EXPECT_THAT(Choose({"mlx5_1"}, 0), Fails(kInvalidArgument, "\"mlx5_1\"", "mlx5_10:1 is ACTIVE"));
  EXPECT_THAT(ChooseRdmaPorts(ListRdmaPorts("/nonexistent"), {}, 0),
              Fails(kNotFound, "no RDMA device"));
}

class CountingRegistrar : public MemoryRegistrar {
 public:
  absl::StatusOr<std::shared_ptr<MemoryRegion>> Register(MutableBytes wanted) override {
    if (wanted.size() > refuses_above) return absl::ResourceExhaustedError("too much");
    sizes.push_back(wanted.size());
    auto region = std::make_shared<MemoryRegion>();
    region->range = wanted;
    return region;
  }
  absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterOnGpu(Gpu&, const GpuAllocation&,
                                                              MutableBytes wanted) override {
    return Register(wanted);
  }
  size_t max_region_size() const override { return largest; }

  // Registers as a transfer of `views` would.
  void Transfer(const std::vector<TensorView>& views) {
    Payload payload;
    for (const TensorView& view : views)
      payload.Append(Must(StridedBytes::From(view, Access::kRead)));
    PayloadRegions regions(payload);
    for (uint64_t at = 0; at < payload.size();)
      at += Must(regions.At(*this, payload.RunAt(at)))->Clip(payload.RunAt(at)).size();
  }

  size_t largest = SIZE_MAX;
  size_t refuses_above = SIZE_MAX;
  std::vector<size_t> sizes;
};

TEST(PayloadRegions, TenThousandViewsOfOneAllocationAreOneRegistration) {
  Data memory(10'000 * 100);
  std::vector<TensorView> views;
  views.reserve(10'000);
  for (size_t i = 0; i < 10'000; ++i)
    views.emplace_back(&memory[i * 7919 % 10'000 * 100], Dims{60});
  CountingRegistrar registrar;
  registrar.Transfer(views);
  EXPECT_THAT(registrar.sizes, ElementsAre(memory.size() - 40));
}

TEST(PayloadRegions, LargeTensorGoesInPiecesAndAnUnmappedGapIsLeftOut) {
  Data memory(2500);
  CountingRegistrar in_pieces;
  in_pieces.largest = 1000;
  in_pieces.Transfer({View(memory)});
  EXPECT_THAT(in_pieces.sizes, ElementsAre(1000, 1000, 500));
  CountingRegistrar with_gap;
  with_gap.refuses_above = 1000;
  with_gap.Transfer({TensorView(&memory[2000], {2, 100}, {-2000, 1})});
  EXPECT_THAT(with_gap.sizes, ElementsAre(100, 100));
}

TEST(PayloadRegions, PermutedViewPinsEachPieceOnlyOnce) {
  Data memory(2000);
  CountingRegistrar registrar;
  registrar.largest = 1000;
  registrar.Transfer({TensorView(memory.data(), {10, 2, 100}, {100, 1000, 1})});
  EXPECT_EQ(std::count(registrar.sizes.begin(), registrar.sizes.end(), 1000), 2);
}

}  // namespace
}  // namespace tensorferry
