#include "api/client_impl.h"
#include "base/limits.h"
#include "formats/file_tasks.h"
#include "formats/tensor_file.h"
#include "graph/ops/builtin_ops.h"
#include "jobs/master/task_list.h"
#include "jobs/specs.h"

namespace tensorferry {
namespace {

v1::Dataset DatasetProto(std::string_view name, const Dataset& dataset) {
  const bool is_npy =
      !dataset.tasks.empty() && FormatOfPath(dataset.tasks[0].name) == FileFormat::kNpy;
  const std::string default_source = is_npy ? kNpyOp : kSafetensorsOp;
  v1::Dataset info;
  info.set_name(std::string(name));
  *info.mutable_source() =
      MakeOpUse(dataset.source.empty() ? default_source : dataset.source, dataset.args);
  info.set_tasks(dataset.tasks.size());
  return info;
}

absl::StatusOr<std::vector<v1::TaskPage>> PagesOf(const std::vector<Task>& tasks, bool are_files) {
  std::vector<v1::TaskPage> pages(PagesFor(tasks.size()));
  for (size_t i = 0; i < tasks.size(); ++i) {
    Task task = tasks[i];
    if (are_files) task.name = ResolveCallerPath(task.name);
    absl::Status status = CheckTask(task);
    if (are_files && task.name.empty()) {
      status = Invalid("it names no file, and the dataset has no source of your own");
    }
    if (!status.ok()) return WithContext(DescribeTask(i, task), status);
    AppendTask(task, pages[i / kTasksInPage]);
  }
  return pages;
}

uint64_t DigestOf(const std::vector<v1::TaskPage>& pages) {
  uint64_t digest = 0;
  for (const v1::TaskPage& page : pages) {
    digest = Fnv1aHash(absl::StrCat(digest, " ", page.SerializeAsString()));
  }
  return digest;
}

Attrs ArgsOf(const v1::Dataset& info) { return ReadAttrs(info.source().args()).value_or(Attrs()); }

}  // namespace

absl::Status Client::CreateDataset(std::string_view name, const Dataset& dataset,
                                   const CallOptions& options) {
  const Instant deadline = After(impl_->TimeoutOf(options));
  const auto send = [&](const Dataset& whole) -> absl::Status {
    v1::CreateDatasetRequest request;
    *request.mutable_dataset() = DatasetProto(name, whole);
    FERRY_RETURN_IF_ERROR(CheckDataset(request.dataset()));
    FERRY_ASSIGN_OR_RETURN(const auto pages,
                           PagesOf(whole.tasks, IsFileOp(request.dataset().source().op())));
    request.mutable_dataset()->set_digest(DigestOf(pages));
    while (request.first_page() < pages.size()) {
      request.clear_pages();
      size_t bytes = 0;
      for (size_t i = request.first_page(); i < pages.size() && bytes < kPageBytesInCall; ++i) {
        bytes += (*request.add_pages() = pages[i]).ByteSizeLong();
      }
      FERRY_ASSIGN_OR_RETURN(const auto response,
                             impl_->Call(request, Impl::Until(deadline, options)));
      request.set_first_page(response.next_page());
    }
    return absl::OkStatus();
  };
  const auto create = [&]() -> absl::Status {
    if (!dataset.source.empty() && !IsFileOp(dataset.source)) return send(dataset);
    FERRY_ASSIGN_OR_RETURN(std::vector<Task> files, WithFoldersListed(dataset.tasks));
    return send({std::move(files), dataset.source, dataset.args});
  };
  return WithContext("cannot create the dataset " + Quoted(name), create());
}

absl::StatusOr<Dataset> Client::ReadDataset(std::string_view name, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckDatasetName(name));
  const Instant deadline = After(impl_->TimeoutOf(options));
  v1::ReadDatasetRequest request;
  request.set_name(std::string(name));
  Dataset dataset;
  for (uint64_t id = 0;;) {
    FERRY_ASSIGN_OR_RETURN(const auto response,
                           impl_->Call(request, Impl::Until(deadline, options)));
    if (std::exchange(id, response.id()) != response.id() && request.first_page() > 0) {
      return Error(absl::StatusCode::kAborted, "the dataset ", Quoted(name),
                   " was replaced while it was being read");
    }
    const v1::Dataset& info = response.dataset();
    for (const v1::TaskPage& page : response.pages()) {
      FERRY_RETURN_IF_ERROR(CheckPage(page, request.first_page(), info.tasks()));
      for (int i = 0; i < page.starts_size(); ++i) dataset.tasks.push_back(TaskAt(page, i));
      request.set_first_page(request.first_page() + 1);
    }
    if (dataset.tasks.size() < info.tasks()) continue;
    dataset.source = info.source().op();
    dataset.args = ArgsOf(info);
    return dataset;
  }
}

absl::StatusOr<std::vector<DatasetInfo>> Client::ListDatasets(const CallOptions& options) {
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(v1::ListDatasetsRequest(), options));
  std::vector<DatasetInfo> datasets;
  for (const v1::Dataset& info : response.datasets()) {
    datasets.push_back({info.name(), info.tasks(), info.source().op(), ArgsOf(info)});
  }
  return datasets;
}

absl::Status Client::DeleteDataset(std::string_view name, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckDatasetName(name));
  v1::DeleteDatasetRequest request;
  request.set_name(std::string(name));
  return WithContext("cannot delete the dataset " + Quoted(name),
                     impl_->Call(request, options).status());
}

}  // namespace tensorferry
