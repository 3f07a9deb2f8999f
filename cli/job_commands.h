// What the `dataset` and `job` subcommands do once their arguments are parsed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"

namespace tensorferry {

struct NewDataset {
  std::string name;
  std::vector<std::string> paths;
  std::optional<int64_t> range;
  std::optional<int64_t> task_size;
  std::string source;
  Attrs args;
};

// NAME=VALUE. A value is text unless JSON would read it as something else.
absl::Status ParseArgument(const std::string& text, Attrs& args);

absl::Status CreateDataset(const NewDataset& dataset, Client& client, Console& console);
absl::Status ListDatasets(Client& client, Console& console);
absl::Status ShowDataset(const std::string& name, Client& client, Console& console);
absl::Status DeleteDataset(const std::string& name, Client& client, Console& console);

// With `wait`, these two follow the job to its end, and fail unless it succeeds.
absl::Status SubmitJob(const std::string& dataset, const JobOptions& options, bool wait,
                       Client& client, Console& console);
absl::Status ShowJob(const std::string& name, bool wait, Client& client, Console& console);
absl::Status ListJobs(Client& client, Console& console);
absl::Status CancelJob(const std::string& name, Client& client, Console& console);

}  // namespace tensorferry
