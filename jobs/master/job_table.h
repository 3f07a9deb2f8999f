#pragma once

#include <list>
#include <map>
#include <string>

#include "jobs/master/dataset_table.h"
#include "jobs/master/job.h"

namespace tensorferry {

// The master's jobs, which it keeps in the journal. The dispatcher owns it. Not thread-safe.
class JobTable {
 public:
  JobTable(DatasetTable& datasets, Nanos heartbeat_timeout)
      : datasets_(datasets), heartbeat_timeout_(heartbeat_timeout) {}

  // Call it after DatasetTable::Restore. `journal` may be null.
  absl::Status Restore(Journal* journal, const std::vector<Record>& stored);

  absl::StatusOr<const Job*> Submit(const v1::SubmitJobRequest& request);
  absl::StatusOr<const Job*> Cancel(const std::string& name);

  // Oldest first.
  std::list<Job>& jobs() { return jobs_; }
  // The latest job of that name.
  absl::StatusOr<Job*> Find(const std::string& name);
  // Null if there is none.
  Job* Find(uint64_t id);
  // These fail if a running job reads, or makes, that dataset.
  absl::Status CheckNotInput(const std::string& dataset) const;
  absl::Status CheckNotOutput(const std::string& dataset) const;

  // Stores the jobs whose changes are at least that urgent. A complete job succeeds, and its output
  // becomes a dataset, only once that is stored.
  absl::Status Save(Job::Unsaved from);

 private:
  Job& Add(const Record& head);
  std::vector<uint64_t> OldestEnded() const;

  DatasetTable& datasets_;
  const Nanos heartbeat_timeout_;
  Journal* journal_ = nullptr;
  std::list<Job> jobs_;
  std::map<uint64_t, Job*> by_id_;
};

}  // namespace tensorferry
