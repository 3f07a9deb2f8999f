// UCX's own reasons in our errors.

#include <thread>

#include <ucs/debug/log_def.h>

#include "dataplane/backends/ucx/context.h"
#include "tests/support/matchers.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

absl::Status OpenAbsentDevice() {
  return UcxContext::Create({{"TLS", "tcp", UcxSetting::Strength::kDerived},
                             {"NET_DEVICES", "absent0", UcxSetting::Strength::kDerived}})
      .status();
}

TEST(UcxLog, ReasonReachesTheStatus) {
  EXPECT_THAT(OpenAbsentDevice(), Fails(kUnavailable, "UCX cannot open it", "'absent0'"));
  const ScopedVariable wrong("UCX_MAX_RNDV_RAILS", "several");
  EXPECT_THAT(OpenAbsentDevice(),
              Fails(kUnavailable, "variable is wrong", "RNDV_RAILS", "several"));
}

TEST(UcxLog, ReasonIsNeverAnEarlierCallsOrAnotherThreads) {
  TakeOverUcxLog();
  const auto message = [] { return std::string(UcxError("x", UCS_ERR_BUSY).message()); };
  const std::string bare = message();
  {
    const UcxComplaints of_a_call_that_succeeded;
    ucs_warn("earlier");
  }
  ucs_error("between calls");
  EXPECT_EQ(message(), bare);
  const UcxComplaints complaints;
  std::thread([] { ucs_error("elsewhere"); }).join();
  for (int i = 0; i < 2; ++i) ucs_error("cause\n%d", 7);
  ucs_error("effect");
  EXPECT_EQ(message(), bare + " (cause\\x0a7; effect)");
  EXPECT_EQ(message(), bare);
}

// UCX reads these variables as it loads, so each needs a new process.
TEST(UcxLog, UsersOwnLevelKeepsBothTheReasonAndTheirLog) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const ScopedVariable file("UCX_LOG_FILE", "stderr");
  const auto report = [] {
    const absl::Status status = OpenAbsentDevice();
    std::cerr << "status: " << status << "\n";
    std::_Exit(0);
  };
  {
    const ScopedVariable level("UCX_LOG_LEVEL", "info");
    EXPECT_EXIT(report(), testing::ExitedWithCode(0), "UCX +WARN .*absent0.*status: .*absent0");
  }
  const ScopedVariable level("UCX_LOG_LEVEL", "fatal");
  EXPECT_EXIT(report(), testing::ExitedWithCode(0), "^status: .*absent0");
}

}  // namespace
}  // namespace tensorferry
