#pragma once

#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/clock.h"
#include "base/status.h"

namespace tensorferry {

using enum absl::StatusCode;

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): used within one expression.
inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

#define EXPECT_OK(expression) EXPECT_EQ(::tensorferry::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::tensorferry::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK_AND_ASSIGN(target, expression)    \
  auto FERRY_JOIN(result, __LINE__) = (expression); \
  ASSERT_OK(FERRY_JOIN(result, __LINE__));          \
  target = *std::move(FERRY_JOIN(result, __LINE__))

MATCHER_P2(FailsNaming, code, words, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << "which is " << status;
  return status.code() == code && std::all_of(words.begin(), words.end(), [&](const auto& word) {
           return std::string(status.message()).find(word) != std::string::npos;
         });
}

// Matches a Status or StatusOr with `code` whose message has all of `words`.
template <typename... Words>
auto Fails(absl::StatusCode code, const Words&... words) {
  return FailsNaming(code, std::vector<std::string>{words...});
}

// The value, for set-up that no test could go on without.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

// Whether this is the Soft-RoCE guest, which is some twenty times slower and the tests' own to
// break.
inline bool IsEmulated() {
  const char* rdma = std::getenv("TENSORFERRY_TEST_RDMA");
  return rdma != nullptr && std::string_view(rdma) == "emulated";
}

// Far longer than anything should take; only a broken test waits this long.
inline constexpr absl::Duration kLongWait = absl::Seconds(60);

template <typename Condition>
bool Eventually(Condition condition) {
  const WaitLimit wait_limit{After(kLongWait)};
  while (!condition()) {
    if (!wait_limit.Pause(std::chrono::milliseconds(2))) return false;
  }
  return true;
}

}  // namespace tensorferry
