#include "base/usable_cores.h"

#include <sched.h>

#include <thread>

#include "tests/support/made_up_host.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

TEST(CpuQuota, IsTheLeastOfNestedCgroups) {
  const MadeUpHost host;
  EXPECT_EQ(CpuQuota(host.root()), std::nullopt);
  host.Write("proc/self/cgroup", "0::/pod/container");
  host.Write("sys/fs/cgroup/pod/container/cpu.max", "max 100000");
  EXPECT_EQ(CpuQuota(host.root()), std::nullopt);
  host.Write("sys/fs/cgroup/pod/cpu.max", "250000 100000");
  EXPECT_EQ(CpuQuota(host.root()), 2.5);
  host.Write("sys/fs/cgroup/pod/container/cpu.max", "25000 50000");
  EXPECT_EQ(CpuQuota(host.root()), 0.5);
}

TEST(CpuQuota, IsFoundInAContainerThatMountsOnlyItsOwnVersion1Cgroup) {
  const MadeUpHost host;
  host.Write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc");
  host.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  host.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(CpuQuota(host.root()), std::nullopt);
  host.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000");
  EXPECT_EQ(CpuQuota(host.root()), 1.5);
}

TEST(UsableCores, IsTheMaskOrTheQuotaRoundedUp) {
  cpu_set_t mask;
  ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
  const MadeUpHost host;
  EXPECT_EQ(UsableCores(host.root()), CPU_COUNT(&mask));
  host.Write("proc/self/cgroup", "0::/");
  host.Write("sys/fs/cgroup/cpu.max", "1000 100000");
  EXPECT_EQ(UsableCores(host.root()), 1);
  host.Write("sys/fs/cgroup/cpu.max", "110000 100000");
  EXPECT_EQ(UsableCores(host.root()), std::min(2, CPU_COUNT(&mask)));

  std::thread([&] {
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(UsableCores(host.root()), 1);
  }).join();
}

}  // namespace
}  // namespace tensorferry
