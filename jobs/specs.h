// Datasets' and jobs' settings, checked in the same way by callers and by the master.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"

#include "proto/jobs.pb.h"

namespace tensorferry {

// A failed task's error message is cut to this.
inline constexpr size_t kMaxTaskErrorSize = 2000;

// Whether an option is from 1 to `max`.
absl::Status CheckRange(const char* name, int64_t value, int64_t max);
absl::Status CheckDatasetName(std::string_view name);
// Not CheckJobName, which is for the first part of a worker's name.
absl::Status CheckNameOfJob(std::string_view name);

absl::Status CheckDataset(const v1::Dataset& dataset);
absl::Status CheckJobSpec(const v1::JobSpec& spec);

// The session in which a job's workers and consumers meet.
std::string SessionNameOf(const v1::Job& job);
// The file that a batch job's sink writes for one task. It has the job's id, so it is unique.
std::string OutputPathOf(const v1::Job& job, uint64_t task_index);

}  // namespace tensorferry
