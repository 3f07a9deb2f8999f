// Datasets' and jobs' settings, checked in the same way by callers and by the master.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "proto/jobs.pb.h"

namespace tensorferry {

// Of what a failed task says.
inline constexpr size_t kLongestError = 2000;

// Whether an option is from 1 to `most`.
absl::Status CheckRange(const char* name, int64_t value, int64_t most);
absl::Status CheckDatasetName(std::string_view name);
// Not CheckJobName, which is for the first part of a worker's name.
absl::Status CheckNameOfJob(std::string_view name);

absl::Status CheckDataset(const v1::Dataset& dataset);
absl::Status CheckJobSpec(const v1::JobSpec& spec);

// Where a job's workers and consumers meet.
std::string SessionNameOf(const v1::Job& job);
// What a batch job's sink writes for one task. No two jobs have the same.
std::string OutputPathOf(const v1::Job& job, uint64_t task_index);

}  // namespace tensorferry
