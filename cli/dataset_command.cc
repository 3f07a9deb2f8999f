#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"

#include "base/limits.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "formats/file_tasks.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

Json ToJson(const Attrs& args) {
  Json object = Json::object();
  for (const auto& [name, value] : args) {
    object[name] = std::visit([](const auto& each) { return Json(each); }, value);
  }
  return object;
}

std::string DescribeSource(const std::string& source, const Attrs& args) {
  std::string text = source;
  const Json object = ToJson(args);
  for (const auto& [name, value] : object.items())
    absl::StrAppend(&text, " ", name, "=", value.dump());
  return text;
}

absl::StatusOr<std::vector<Task>> TasksOf(const NewDataset& dataset) {
  std::vector<Task> tasks;
  if (dataset.range) {
    FERRY_RETURN_IF_ERROR(
        CheckCount("tasks", (*dataset.range - 1) / *dataset.task_size + 1, kMaxTasks));
    for (int64_t start = 0; start < *dataset.range; start = tasks.back().stop) {
      tasks.push_back({"", start, start + std::min(*dataset.task_size, *dataset.range - start)});
    }
  }
  // Only the built-in sources take tasks' names for paths.
  const bool reads_files = dataset.source.empty() || IsFileOp(dataset.source);
  for (const std::string& path : dataset.paths) {
    std::error_code error;
    if (reads_files && !fs::exists(path, error)) {
      std::fprintf(stderr,
                   "tensorferry: warning: %s is not on this host; the workers must have it\n",
                   Quoted(path).c_str());
    }
    tasks.push_back({path});
  }
  return reads_files ? WithFoldersListed(tasks) : tasks;
}

}  // namespace

absl::Status ParseArgument(const std::string& text, Attrs& args) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos)
    return Invalid(Quoted(text), " is not NAME=VALUE");
  const auto [entry, is_new] = args.try_emplace(text.substr(0, equals), text.substr(equals + 1));
  if (!is_new) return Invalid(Quoted(entry->first), " is given twice");
  const auto is_whole = [](const Json& value) {
    return value.is_number_integer() &&
           (!value.is_number_unsigned() || value.get<uint64_t>() <= INT64_MAX);
  };
  const Json value = Json::parse(text.substr(equals + 1), nullptr, /*allow_exceptions=*/false);
  if (const std::string word = absl::AsciiStrToLower(text.substr(equals + 1));
      word == "true" || word == "false") {
    entry->second = word == "true";
  }
  if (is_whole(value)) entry->second = value.get<int64_t>();
  // JSON also reads a whole number that is too long for one as a real.
  if (value.is_number_float() && text.find_first_of(".eE", equals) != std::string::npos) {
    entry->second = value.get<double>();
  }
  if (value.is_string()) entry->second = value.get<std::string>();
  if (value.is_array() && std::all_of(value.begin(), value.end(), is_whole)) {
    entry->second = value.get<std::vector<int64_t>>();
  }
  return absl::OkStatus();
}

absl::Status CreateDataset(const NewDataset& dataset, Client& client, Console& console) {
  Dataset made{{}, dataset.source, dataset.args};
  FERRY_ASSIGN_OR_RETURN(made.tasks, TasksOf(dataset));
  FERRY_RETURN_IF_ERROR(client.CreateDataset(dataset.name, made, {.cancel = console.interrupt()}));
  console.Report(absl::StrCat("created ", Quoted(dataset.name), " with ", made.tasks.size(),
                              made.tasks.size() == 1 ? " task" : " tasks"),
                 {{"name", dataset.name}, {"tasks", made.tasks.size()}});
  return absl::OkStatus();
}

absl::Status ListDatasets(Client& client, Console& console) {
  FERRY_ASSIGN_OR_RETURN(const auto datasets, client.ListDatasets({.cancel = console.interrupt()}));
  std::vector<std::vector<std::string>> rows = {{"DATASET", "TASKS", "SOURCE"}};
  Json list = Json::array();
  for (const DatasetInfo& info : datasets) {
    rows.push_back({info.name, absl::StrCat(info.tasks), DescribeSource(info.source, info.args)});
    list.push_back({{"name", info.name},
                    {"tasks", info.tasks},
                    {"source", info.source},
                    {"args", ToJson(info.args)}});
  }
  console.Report(FormatTable(std::move(rows)), {{"datasets", list}});
  return absl::OkStatus();
}

absl::Status ShowDataset(const std::string& name, Client& client, Console& console) {
  FERRY_ASSIGN_OR_RETURN(const Dataset dataset,
                         client.ReadDataset(name, {.cancel = console.interrupt()}));
  std::vector<std::vector<std::string>> rows = {{"TASK", "START", "STOP", "NAME"}};
  Json tasks = Json::array();
  for (const Task& task : dataset.tasks) {
    const bool to_end = task.stop == Task::kEnd;
    if (console.json()) {
      tasks.push_back({{"name", task.name},
                       {"start", task.start},
                       {"stop", to_end ? Json() : Json(task.stop)}});
    } else {
      rows.push_back({absl::StrCat(rows.size() - 1), absl::StrCat(task.start),
                      to_end ? "end" : absl::StrCat(task.stop), task.name});
    }
  }
  console.Report(absl::StrCat("source: ", Printable(DescribeSource(dataset.source, dataset.args)),
                              "\n", FormatTable(std::move(rows))),
                 {{"name", name},
                  {"source", dataset.source},
                  {"args", ToJson(dataset.args)},
                  {"tasks", std::move(tasks)}});
  return absl::OkStatus();
}

absl::Status DeleteDataset(const std::string& name, Client& client, Console& console) {
  FERRY_RETURN_IF_ERROR(client.DeleteDataset(name, {.cancel = console.interrupt()}));
  console.Report("deleted " + Quoted(name), {{"deleted", name}});
  return absl::OkStatus();
}

}  // namespace tensorferry
