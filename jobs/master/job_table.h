#pragma once

#include <list>
#include <map>
#include <string>

#include "jobs/master/dataset_table.h"
#include "jobs/master/job.h"

namespace tensorferry {

// The master's jobs, and their place in its journal. Not thread-safe.
class JobTable {
 public:
  // `wait_limit` is the heartbeat timeout.
  JobTable(DatasetTable& datasets, Nanos wait_limit)
      : datasets_(datasets), wait_limit_(wait_limit) {}

  // After the datasets. `journal` may be null.
  absl::Status Restore(Journal* journal, const std::vector<Record>& stored);

  absl::StatusOr<const Job*> Submit(const v1::SubmitJobRequest& request);
  absl::StatusOr<const Job*> Cancel(const std::string& name);

  // Oldest first.
  std::list<Job>& jobs() { return jobs_; }
  // The latest of that name.
  absl::StatusOr<Job*> Find(const std::string& name);
  // Null if there is none.
  Job* Find(uint64_t id);
  absl::Status CheckNobodyReads(const std::string& dataset) const;
  absl::Status CheckNobodyMakes(const std::string& dataset) const;

  // Stores the jobs with changes of that urgency or more. Complete ones succeed, along with their
  // outputs, once that is stored.
  absl::Status Save(Job::Unsaved from);

 private:
  void Add(Job job);
  std::vector<uint64_t> OldestEnded() const;

  DatasetTable& datasets_;
  const Nanos wait_limit_;
  Journal* journal_ = nullptr;
  std::list<Job> jobs_;
  std::map<uint64_t, Job*> by_id_;
};

}  // namespace tensorferry
