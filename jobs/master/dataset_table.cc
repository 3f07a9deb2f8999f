#include "jobs/master/dataset_table.h"

#include "base/limits.h"
#include "control/master/request_log.h"
#include "jobs/specs.h"

namespace tensorferry {
namespace {

constexpr Nanos kUploadTimeout = std::chrono::seconds(30);

}  // namespace

absl::Status WriteAhead(Journal* journal, const Transaction& transaction) {
  if (journal == nullptr) return absl::OkStatus();
  return WithContext("the master changed nothing", journal->Write(transaction));
}

absl::Status DatasetTable::Restore(Journal* journal, const std::vector<Record>& stored) {
  journal_ = journal;
  for (size_t i = 0; i < stored.size(); ++i) {
    if (stored[i]->has_page()) return journal->Damaged("a list of tasks has lost its dataset");
    if (!stored[i]->has_dataset()) continue;
    StoredDataset dataset{stored[i]};
    while (!dataset.has_all_pages()) {
      if (++i == stored.size() || !stored[i]->has_page() || stored[i]->owner() != dataset.id() ||
          stored[i]->number() != dataset.pages.size()) {
        return journal->Damaged("a dataset has lost tasks");
      }
      dataset.pages.push_back(stored[i]);
    }
    Add(std::move(dataset));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::CreateDatasetResponse> DatasetTable::Create(
    const v1::CreateDatasetRequest& request) {
  FERRY_RETURN_IF_ERROR(CheckDataset(request.dataset()));
  v1::CreateDatasetResponse response;
  const std::string key = request.dataset().SerializeAsString();
  if (const auto existing = Find(request.dataset().name()); existing.ok()) {
    if ((*existing)->info().SerializeAsString() != key) {
      return absl::AlreadyExistsError("it exists with other contents; delete that first");
    }
    response.set_next_page((*existing)->pages.size());
    return response;
  }
  auto taken = uploads_.extract(key);
  Upload upload =
      taken ? std::move(taken.mapped()) : Upload{StoredDataset::Begin(request.dataset())};
  StoredDataset& dataset = upload.dataset;
  if (request.first_page() == dataset.pages.size()) {
    upload.idle = {};
    for (const v1::TaskPage& page : request.pages()) {
      FERRY_RETURN_IF_ERROR(CheckPage(page, dataset.pages.size(), dataset.info().tasks()));
      upload.name_bytes += page.names().size();
      FERRY_RETURN_IF_ERROR(CheckSize("the list of tasks", upload.name_bytes, kMaxTaskListSize));
      dataset.AddPage(page);
    }
  }
  response.set_next_page(dataset.pages.size());
  if (!dataset.has_all_pages()) {
    uploads_.emplace(key, std::move(upload));
    return response;
  }
  FERRY_RETURN_IF_ERROR(CheckNew(dataset.info().name()));
  Transaction transaction;
  dataset.AddTo(transaction);
  FERRY_RETURN_IF_ERROR(WriteAhead(journal_, transaction));
  Add(std::move(dataset));
  return response;
}

absl::StatusOr<v1::ReadDatasetResponse> DatasetTable::Read(
    const v1::ReadDatasetRequest& request) const {
  FERRY_ASSIGN_OR_RETURN(const auto dataset, Find(request.name()));
  v1::ReadDatasetResponse response;
  response.set_id(dataset->id());
  *response.mutable_dataset() = dataset->info();
  size_t bytes = 0;
  for (uint64_t i = request.first_page(); i < dataset->pages.size() && bytes < kPageBytesInCall;
       ++i) {
    bytes += (*response.add_pages() = dataset->pages[i]->page()).ByteSizeLong();
  }
  return response;
}

v1::ListDatasetsResponse DatasetTable::List() const {
  v1::ListDatasetsResponse response;
  for (const auto& [name, dataset] : datasets_) *response.add_datasets() = dataset->info();
  return response;
}

absl::Status DatasetTable::Delete(const v1::DeleteDatasetRequest& request) {
  FERRY_ASSIGN_OR_RETURN(const auto dataset, Find(request.name()));
  FERRY_RETURN_IF_ERROR(WriteAhead(
      journal_, {.requests = {RequestLog::Receipt(request)}, .erased_owners = {dataset->id()}}));
  datasets_.erase(request.name());
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const StoredDataset>> DatasetTable::Find(
    const std::string& name) const {
  const auto found = datasets_.find(name);
  if (found != datasets_.end()) return found->second;
  return Error(absl::StatusCode::kNotFound, "there is no dataset ", Quoted(name));
}

absl::Status DatasetTable::CheckNew(const std::string& name) const {
  if (datasets_.contains(name)) {
    return Error(absl::StatusCode::kAlreadyExists, "the dataset ", Quoted(name), " already exists");
  }
  if (datasets_.size() < kMaxDatasets) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "the master has its limit of ", kMaxDatasets,
               " datasets; delete some");
}

void DatasetTable::Add(StoredDataset dataset) {
  const std::string name = dataset.info().name();
  datasets_[name] = std::make_shared<const StoredDataset>(std::move(dataset));
}

void DatasetTable::Advance(Nanos span) {
  for (auto& [id, upload] : uploads_) upload.idle += span;
  std::erase_if(uploads_, [](const auto& entry) { return entry.second.idle > kUploadTimeout; });
}

}  // namespace tensorferry
