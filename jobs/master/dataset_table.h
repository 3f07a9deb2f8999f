#pragma once

#include <map>
#include <memory>
#include <string>

#include "jobs/master/task_list.h"

namespace tensorferry {

// The master's datasets. Not thread-safe.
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
  // It has been stored.
  void Add(StoredDataset dataset);
  // Drops the lists whose senders have gone.
  void Advance(Nanos span);

 private:
  struct Draft {
    StoredDataset dataset;
    size_t name_bytes = 0;
    Nanos silence = {};
  };

  static absl::Status Extend(Draft& draft, const v1::CreateDatasetRequest& request);
  absl::Status Commit(StoredDataset dataset);

  Journal* journal_ = nullptr;
  std::map<std::string, std::shared_ptr<const StoredDataset>> datasets_;
  std::map<std::string, Draft> drafts_;  // By their serialised description.
};

// Stores it, if there is a journal, before the caller changes anything.
absl::Status StoreFirst(Journal* journal, const Transaction& transaction);

}  // namespace tensorferry
