// How UCX is set up for an RDMA port.

#include "dataplane/backends/ucx/rdma/settings.h"
#include "tests/support/matchers.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

constexpr UcxVersion kOldestUcx = {1, 13};
constexpr UcxVersion kNewUcx = {1, 22};

// Empty if it is left to UCX.
std::string ValueOf(const std::string& key, const PortSetup& setup) {
  std::string values;
  for (const UcxSetting& setting : SettingsFor(setup)) {
    if (setting.key == key) values += setting.value;
  }
  return values;
}

TEST(RdmaSettings, NarrowerChoiceOfRcIsKept) {
  for (const auto& [theirs, ours] : std::map<std::string, std::string>{{"all", "rc"},
                                                                       {"ib,sm", "rc"},
                                                                       {"rc_v,rc_x", "rc"},
                                                                       {"^dc", "rc"},
                                                                       {"rc_v,tcp", "rc_v"},
                                                                       {"rc_verbs", "rc_v"},
                                                                       {"^rc_mlx5", "rc_v"},
                                                                       {"dc,rc_x", "rc_x"},
                                                                       {"^rc_v", "rc_x"}}) {
    const ScopedVariable variable("UCX_TLS", theirs.c_str());
    EXPECT_OK(CheckUcxAllowsRc()) << theirs;
    EXPECT_EQ(ValueOf("TLS", {.port = "p", .gpudirect = true}), ours + ",cuda_copy") << theirs;
  }
  for (const char* theirs : {"dc,ud", "^rc", "^ib", "^rc_v,rc_mlx5"}) {
    const ScopedVariable variable("UCX_TLS", theirs);
    EXPECT_THAT(CheckUcxAllowsRc(), Fails(kFailedPrecondition, theirs, "leaves out rc"));
  }
}

TEST(RdmaSettings, KeysGoOnlyToVersionsThatKnowThem) {
  for (const auto& [key, since] : std::map<std::string, unsigned>{{"IB_PCI_RELAXED_ORDERING", 15},
                                                                  {"IB_ROCE_REACHABILITY_MODE", 19},
                                                                  {"MAX_RMA_RAILS", 16},
                                                                  {"PROTOS", 16},
                                                                  {"RCACHE_PURGE_ON_FORK", 16},
                                                                  {"PROTO_EMULATION_ENABLE", 21}}) {
    PortSetup setup{
        .port = "p", .ethernet = true, .version = {1, since}, .kernel_copies_pinned_pages = true};
    EXPECT_NE(ValueOf(key, setup), "") << key;
    --setup.version.minor;
    EXPECT_EQ(ValueOf(key, setup), "") << key;
  }
}

TEST(RdmaSettings, CacheSurvivesAForkOnlyWhereTheKernelCopiesPinnedPages) {
  PortSetup setup{.port = "p", .version = kNewUcx, .kernel_copies_pinned_pages = true};
  EXPECT_EQ(ValueOf("RCACHE_PURGE_ON_FORK", setup), "n");
  setup.kernel_copies_pinned_pages = false;
  EXPECT_EQ(ValueOf("RCACHE_PURGE_ON_FORK", setup), "");
}

TEST(RdmaSettings, GenerousLimitBoundsTheCacheAndATightOneTurnsItOff) {
  PortSetup setup{.port = "p", .ports_sharing_limit = 8, .version = kNewUcx};
  EXPECT_EQ(ValueOf("RCACHE_MAX_SIZE", setup), "");

  setup.locked_memory_limit = uint64_t{64} << 30;
  EXPECT_EQ(ValueOf("RCACHE_MAX_SIZE", setup), absl::StrCat(uint64_t{2} << 30));
  for (const char* key : {"RCACHE_ENABLE", "IB_RX_QUEUE_LEN", "IB_PCI_RELAXED_ORDERING"})
    EXPECT_EQ(ValueOf(key, setup), "") << key;
  setup.version = kOldestUcx;
  EXPECT_EQ(ValueOf("RCACHE_ENABLE", setup), "n");
  EXPECT_EQ(ValueOf("IB_REG_METHODS", setup), "");

  setup.locked_memory_limit = 1 << 30;
  EXPECT_EQ(ValueOf("RCACHE_ENABLE", setup), "n");
  EXPECT_EQ(ValueOf("IB_REG_METHODS", setup), "direct");
  EXPECT_EQ(ValueOf("IB_RX_QUEUE_LEN", setup), "512");
}

TEST(RdmaSettings, CacheIsOffWhereItCouldGoStale) {
  EXPECT_EQ(ValueOf("RCACHE_ENABLE", {.port = "p", .version = kNewUcx, .sees_unmapping = false}),
            "n");
}

TEST(RdmaSettings, UsersGidOverridesTheOneThatWasFound) {
  PortSetup setup{.port = "p", .needed_gid_index = 7};
  EXPECT_EQ(ValueOf("IB_GID_INDEX", setup), "7");
  setup.options.gid_index = 3;
  EXPECT_EQ(ValueOf("IB_GID_INDEX", setup), "3");
}

}  // namespace
}  // namespace tensorferry
