// Binding the progress thread to a made-up NUMA node.

#include <sched.h>

#include <future>

#include "dataplane/backends/ucx/rdma/affinity.h"
#include "tests/support/log_capture.h"
#include "tests/support/made_up_host.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

std::vector<int> CpusOfThisThread() {
  cpu_set_t mask{};
  EXPECT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

// Nobody else polls, so the progress thread runs the task.
std::vector<int> CpusOfProgressThread(ProgressEngine& engine) {
  std::promise<std::vector<int>> cpus;
  {
    const ProgressEngine::Lock lock(engine);
    engine.NextRound([&] { cpus.set_value(CpusOfThisThread()); });
  }
  std::vector<int> result = cpus.get_future().get();
  const ProgressEngine::Lock until_the_task_has_returned(engine);
  return result;
}

TEST(RdmaAffinity, OnlyTheProgressThreadIsBoundAndOnlyToCpusThatItHad) {
  const std::vector<int> allowed = CpusOfThisThread();
  if (allowed.size() < 2) GTEST_SKIP() << "it needs two CPUs";
  const int last = allowed.back();
  const MadeUpHost host;
  host.Write("sys/devices/system/node/node0/cpulist", absl::StrCat(last + 1, "-", last + 4));
  host.Write("sys/devices/system/node/node1/cpulist",
             absl::StrCat(last + 9, ",", last, "-", last + 2));
  ProgressEngine engine;
  const LogCapture log;
  BindProgressThread(engine, 0, host.root() / "sys");
  EXPECT_THAT(log.text(), testing::HasSubstr("may use no CPU of NUMA node 0"));
  EXPECT_EQ(CpusOfProgressThread(engine), allowed);
  BindProgressThread(engine, 1, host.root() / "sys");
  EXPECT_THAT(CpusOfProgressThread(engine), testing::ElementsAre(last));
  EXPECT_EQ(CpusOfThisThread(), allowed);
}

}  // namespace
}  // namespace tensorferry
