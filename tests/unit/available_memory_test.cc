#include "base/available_memory.h"

#include <filesystem>
#include <fstream>

#include "base/system.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

TEST(AvailableMemory, IsTheLeastThatTheHostAndEachCgroupHaveLeft) {
  const std::string root = absl::StrCat(testing::TempDir(), "memory-", RandomId());
  const auto write = [&](const std::string& path, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  };
  write("/proc/meminfo", "MemTotal: 900 kB\nMemFree: 1 kB\nMemAvailable: 100 kB\n");
  EXPECT_EQ(AvailableMemory(root), 102'400);

  write("/proc/self/cgroup", "0::/job/step\n");
  write("/sys/fs/cgroup/job/step/memory.max", "max\n");
  write("/sys/fs/cgroup/job/memory.max", "50000\n");
  write("/sys/fs/cgroup/job/memory.stat", "anon 9000\nfile 40000\nshmem 1000\n");
  EXPECT_EQ(AvailableMemory(root), 40'000);

  write("/proc/self/cgroup", "5:cpu:/\n4:memory:/\n");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  write("/sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 2000\n");
  EXPECT_EQ(AvailableMemory(root), 5000);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace tensorferry
