// What a made-up sysfs says of its ports.

#include "dataplane/hardware/rdma_ports.h"

#include "tests/support/made_up_host.h"
#include "tests/support/matchers.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

TEST(RdmaPorts, InfiniBandFabricIsItsPrefixPartitionAndSubnetManager) {
  MadeUpHost host;
  host.AddInfiniBand({"mlx5_0"}, /*subnet_manager=*/0x1a);
  EXPECT_EQ(host.Ports()[0].fabric, "fe80000000000000/pkey 0x7fff/sm 0x1a");
  // A tenant is a limited member of the default partition, and a full one of its own.
  const std::string port = MadeUpHost::PortOf("mlx5_0");
  host.Write(port + "pkeys/0", "0x7fff");
  host.Write(port + "pkeys/1", "0x8005");
  host.Write(port + "gids/0", "fec0:0000:0000:0002:0002:c903:0000:0001");
  EXPECT_EQ(host.Ports()[0].fabric, "fec0000000000002/pkey 0x5/sm 0x1a");
  {
    const ScopedVariable chosen("UCX_IB_PKEY", "0x7fff");
    EXPECT_THAT(host.Ports()[0].fabric, testing::HasSubstr("pkey 0x7fff"));
  }
  const ScopedVariable absent("UCX_IB_PKEY", "0x6");
  EXPECT_EQ(host.Ports()[0].WhyUnusable(), "has no usable partition key");
}

TEST(RdmaPorts, OnePortsStateIsReadAnew) {
  MadeUpHost host;
  host.AddInfiniBand({"mlx5_0"});
  EXPECT_TRUE(PortIsActive("mlx5_0:1", host.root()));
  EXPECT_FALSE(PortIsActive("mlx5_0:2", host.root()));
  host.Write(MadeUpHost::PortOf("mlx5_0") + "state", "1: DOWN");
  EXPECT_FALSE(PortIsActive("mlx5_0:1", host.root()));
}

TEST(RdmaPorts, RoceFabricIsTheSubnetOfTheGidThatUcxWillTake) {
  MadeUpHost host;
  host.AddRoce({"mlx5_0"}, /*plane=*/7, /*subnet=*/130);
  host.SetGid("mlx5_0", 5, "fd00:0001:0002:00ff:0000:0000:0000:0009");
  host.Write("proc/net/if_inet6", "fd000001000200ff0000000000000009 03 3c 00 80 net_mlx5_0");
  EXPECT_EQ(host.Ports()[0].fabric, "10.7.130.0/24");
  EXPECT_EQ(host.Ports()[0].interface, "net_mlx5_0");
  EXPECT_EQ(host.Ports()[0].needed_gid_index, std::nullopt);
  EXPECT_EQ(host.Ports(1)[0].fabric, kLinkLocalFabric);
  EXPECT_EQ(host.Ports(6)[0].WhyUnusable(), "has no usable GID");
  {
    const ScopedVariable chosen("UCX_IB_GID_INDEX", "5");
    EXPECT_EQ(host.Ports()[0].fabric, "fd00:1:2:f0::/60");
    EXPECT_EQ(host.Ports(3)[0].fabric, "10.7.130.0/24");
  }
  host.Write("proc/net/route", "");
  EXPECT_EQ(host.Ports()[0].fabric, "10.7.130.1/32");
  host.SetGid("mlx5_0", 3, MadeUpHost::kBlankGid);
  EXPECT_EQ(host.Ports()[0].fabric, "fd00:1:2:f0::/60");
}

TEST(RdmaPorts, PodOffersOnlyItsOwnVirtualFunction) {
  MadeUpHost pod;
  pod.AddRoce({.name = "mlx5_0", .has_device_node = false}, 0);
  pod.AddRoce({"mlx5_1"}, 1);
  for (int i = 0; i < 4; ++i) pod.SetGid("mlx5_1", i, MadeUpHost::kBlankGid);
  EXPECT_THAT(pod.Offer(),
              Fails(kUnavailable, "no RDMA port is usable",
                    "mlx5_0:1 has no /dev/infiniband/uverbs0", "mlx5_1:1 has no usable GID"));
  // It is slower and farther than those that the pod can only see.
  pod.AddRoce({.name = "mlx5_12", .gigabits = 100, .pci_switch = 5}, 2, 0, /*first_gid=*/4);
  const PortOffer offer = Must(pod.Offer({.numa_node = 0}));
  ASSERT_EQ(offer.ports.size(), 1);
  EXPECT_EQ(offer.ports[0].name, "mlx5_12:1");
  EXPECT_EQ(pod.Ports()[2].needed_gid_index, 7);
}

TEST(RdmaPorts, CardsWithoutReliableConnectionsAreNamed) {
  MadeUpHost host;
  host.AddInfiniBand({"rdmap16s27"});
  host.Write("sys/class/infiniband/rdmap16s27/device/vendor", "0x1d0f");
  host.AddRoce({"irdma0"}, 0);
  host.Write("sys/class/infiniband/irdma0/node_type", "4: RNIC");
  EXPECT_THAT(host.Offer(), Fails(kUnavailable, "rdmap16s27:1 is an EFA", "irdma0:1 is iWARP"));
}

}  // namespace
}  // namespace tensorferry
