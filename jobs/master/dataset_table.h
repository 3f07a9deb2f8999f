#pragma once

#include <map>
#include <memory>
#include <string>

#include "jobs/master/task_list.h"

namespace tensorferry {

// The master's datasets, which it keeps in the journal. The dispatcher owns it. Not thread-safe.
class DatasetTable {
 public:
  // `journal` may be null.
  absl::Status Restore(Journal* journal, const std::vector<Record>& stored);

  absl::StatusOr<v1::CreateDatasetResponse> Create(const v1::CreateDatasetRequest& request);
  absl::StatusOr<v1::ReadDatasetResponse> Read(const v1::ReadDatasetRequest& request) const;
  v1::ListDatasetsResponse List() const;
  absl::Status Delete(const v1::DeleteDatasetRequest& request);

  absl::StatusOr<std::shared_ptr<const StoredDataset>> Find(const std::string& name) const;
  absl::Status CheckNew(const std::string& name) const;
  // For a dataset that the journal already has.
  void Add(StoredDataset dataset);
  // Drops the uploads that their clients have abandoned.
  void Advance(Nanos span);

 private:
  // A dataset whose pages are still arriving.
  struct Upload {
    StoredDataset dataset;
    size_t name_bytes = 0;
    Nanos idle = {};
  };

  Journal* journal_ = nullptr;
  std::map<std::string, std::shared_ptr<const StoredDataset>> datasets_;
  std::map<std::string, Upload> uploads_;  // By their serialised description.
};

// Writes to the journal, if there is one. Call it before changing anything in memory.
absl::Status WriteAhead(Journal* journal, const Transaction& transaction);

}  // namespace tensorferry
