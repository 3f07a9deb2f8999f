// The limits that docs/cpp.md states. Each is far above real use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

inline constexpr size_t kMaxNameSize = 4096;  // Of a message, tensor, device or barrier.
inline constexpr size_t kMaxSessionNameSize = 1024;
inline constexpr size_t kMaxMetaSize = 64 << 10;
inline constexpr size_t kMaxStructureSize = 16 << 20;
inline constexpr size_t kMaxRank = 64;  // As in NumPy.
inline constexpr size_t kMaxTensorsInMessage = 1'000'000;
inline constexpr uint64_t kMaxMessageSize = uint64_t{4} << 40;
inline constexpr size_t kMaxCallSize = 32 << 20;  // Of a list of blocks or shards.
inline constexpr size_t kMaxBlocksInTransfer = 4'000'000;
inline constexpr size_t kMaxPublications = 1000;  // Of one member.
inline constexpr size_t kMaxPublishedNameSize = 1024;
inline constexpr size_t kMaxPublishedMetaSize = 4096;
inline constexpr size_t kMaxRequestSize = 16 << 20;
inline constexpr size_t kMaxWorkers = 100'000;
inline constexpr size_t kMaxDevicesOfWorker = 1024;
inline constexpr size_t kMaxFilters = 4096;
inline constexpr size_t kMaxNodes = 200'000;  // Of a session.
inline constexpr size_t kMaxNodeNameSize = 1024;
inline constexpr size_t kMaxPartSize = 30 << 20;  // It must fit a call.
inline constexpr size_t kMaxOps = 1000;           // Of a worker.
inline constexpr size_t kMaxOpArguments = 1000;   // Of an op's inputs, and of its outputs.
inline constexpr size_t kMaxPartialFeeds = 1000;
inline constexpr size_t kMaxCallables = 4096;   // Of one caller on one worker, in one session.
inline constexpr size_t kMaxJobNameSize = 256;  // And a dataset's.
inline constexpr size_t kMaxDatasets = 10'000;
inline constexpr size_t kMaxTasks = 10'000'000;      // Of a dataset.
inline constexpr size_t kMaxTaskListSize = 1 << 30;  // Of their names together.
inline constexpr size_t kMaxArgsSize = 64 << 10;
inline constexpr size_t kMaxRunningJobs = 1000;
inline constexpr size_t kMaxTasksOfWorker = 256;  // At once.
inline constexpr size_t kMaxTasksOfConsumer = 4096;
inline constexpr size_t kMaxConsumers = 10'000;  // Of a job.
inline constexpr size_t kMaxPrefetch = 4096;
// What is remembered for each session. Beyond these, the oldest are forgotten.
inline constexpr size_t kEndedNamesKept = 10'000;
inline constexpr size_t kDepartedPeersKept = 1000;

// From this size on, a constant may not cross gRPC.
inline constexpr size_t kLargeConstant = 4096;

inline absl::Status CheckSize(const char* what, uint64_t size, uint64_t limit) {
  if (size <= limit) return absl::OkStatus();
  return Invalid(what, " takes ", size, " bytes; the limit is ", FormatByteSize(limit));
}

inline absl::Status CheckCount(const char* what, uint64_t count, uint64_t limit) {
  if (count <= limit) return absl::OkStatus();
  return Invalid("there are ", count, " ", what, "; the limit is ", limit);
}

}  // namespace tensorferry
