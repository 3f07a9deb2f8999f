// What a master and its callers must agree on, besides the messages in proto/.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"

namespace tensorferry {

// A master and a worker with different versions refuse each other.
inline constexpr uint32_t kControlProtocolVersion = 3;
// A worker takes up to this long to find that its master has restarted.
inline constexpr Nanos kReconnectTime = std::chrono::seconds(2);
// Both ends cut a worker's reason for leaving a session to this size.
inline constexpr size_t kMaxLeavingReasonSize = 512;

// A heartbeat waits one interval for its answer, and counts as missed after half of one more.
inline uint64_t HeartbeatsMissedIn(Nanos silence, Nanos interval) {
  return std::max<int64_t>((silence - interval / 2) / interval, 0);
}

// clang-format off
// The job methods that are answered at once, and those that wait for a round of dispatching.
#define FERRY_PROMPT_JOB_METHODS(X)                                \
  X(CreateDataset) X(ReadDataset) X(ListDatasets) X(DeleteDataset) \
  X(SubmitJob) X(DescribeJob) X(ListJobs) X(CancelJob) X(ReportTasks)
#define FERRY_WAITING_JOB_METHODS(X) X(PullTasks) X(ConsumeJob)

// Every method of MasterService. The client's calls and the server's handlers are made from it.
#define FERRY_MASTER_METHODS(X)                                               \
  X(Register) X(Unregister) X(Heartbeat)                                      \
  X(JoinSession) X(LeaveSession) X(Barrier) X(LeaveBarrier)                   \
  X(Advertise) X(FindVersion) X(AwaitFetched)                                 \
  X(CreateSession) X(ExtendSession) X(CloseSession) X(Reset) X(RenewSessions) \
  X(ListDevices) X(DescribeCluster) X(PlanStep) X(ListOps)                    \
  X(AwaitLameDucks) X(ShutdownWorkers) X(ShutdownMaster)                      \
  FERRY_PROMPT_JOB_METHODS(X) FERRY_WAITING_JOB_METHODS(X)
// clang-format on

}  // namespace tensorferry
