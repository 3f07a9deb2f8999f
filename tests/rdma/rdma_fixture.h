// Workers that use RDMA. SoftRoce's tests run only in the guest, where rxe0 and rxe1 are two rails
// that cannot reach each other.
#pragma once

#include <linux/capability.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <fstream>
#include <future>
#include <list>

#include "base/system.h"
#include "dataplane/hardware/rdma_ports.h"
#include "tests/cluster/local_cluster.h"

namespace tensorferry {

inline uint64_t Counter(const std::string& path) { return std::stoull(ReadLine(path)); }

inline uint64_t LoopbackBytes() { return Counter("/sys/class/net/lo/statistics/tx_bytes"); }

// Of a Soft-RoCE port. A real card need not count what it sends to itself.
inline uint64_t PacketsSent(int rail) {
  return Counter(absl::StrCat("/sys/class/infiniband/rxe", rail, "/ports/1/hw_counters/sent_pkts"));
}

inline uint64_t PinnedKib() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmPin:") {
  }
  status >> word;
  return std::stoull(word);
}

class Rdma : public LocalCluster {
 protected:
  void SetUp() override {
    if (std::getenv("TENSORFERRY_TEST_RDMA") == nullptr)
      GTEST_SKIP() << "`scripts/test rdma` runs it";
    RestartMaster({.heartbeat_interval = absl::Seconds(2)});
  }

  // In an IPC namespace of its own, shared memory is as far away as on another host.
  Session& JoinAsNewHost(const std::string& name, const WorkerOptions& options = {}) {
    workers_.push_back(std::async(std::launch::async, [&] {
                         if (options.transport == Transport::kAuto)
                           EXPECT_EQ(unshare(CLONE_NEWIPC), 0);
                         return StartWorker(name, options);
                       }).get());
    return sessions_.emplace_back(Must(workers_.back().Join("s")));
  }

  const WorkerOptions forced_ = {.transport = Transport::kRdma};
  std::list<Worker> workers_;
  std::list<Session> sessions_;
};

class SoftRoce : public Rdma {
 protected:
  void SetUp() override {
    if (!IsEmulated()) GTEST_SKIP() << "it needs the Soft-RoCE guest of `scripts/test rdma`";
    Rdma::SetUp();
  }
  void TearDown() override {
    if (!IsEmulated()) return;
    sessions_.clear();
    workers_.clear();
    for (int rail : {0, 1}) SetRail(rail, /*up=*/true);
    LimitLockedMemory(RLIM_INFINITY);
  }

  static void SetRail(int rail, bool up) {
    if (ListRdmaPorts().at(rail).active() == up) return;
    const std::string command = absl::StrCat("ip link set roce", rail, up ? " up" : " down");
    // NOLINTNEXTLINE(bugprone-command-processor): the commands are our own.
    ASSERT_EQ(std::system(command.c_str()), 0);
    ASSERT_TRUE(Eventually([&] { return ListRdmaPorts().at(rail).active() == up; }));
  }

  // Threads that start later inherit the lost capability.
  static void LimitLockedMemory(rlim_t bytes) {
    const rlimit limit{bytes, RLIM_INFINITY};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, 2> sets{};
    syscall(SYS_capget, &header, sets.data());
    sets[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    ASSERT_EQ(syscall(SYS_capset, &header, sets.data()), 0);
  }
};

}  // namespace tensorferry
