// What the subcommands do once their arguments are parsed. Each is defined in the *_command.cc file
// that has its name.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "cli/console.h"
#include "perf/bench/plan.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry {

struct FileTransfer {
  std::string path;
  std::string peer;
  std::string session = "files";
};

struct ModelTransfer {
  std::string path;
  std::string name;  // Of the publication.
  std::optional<int64_t> version;
  std::optional<int> readers;  // Stop serving once this many have fetched it.
  bool serve = false;          // For a fetch.
  std::string session = "files";
};

struct TraceRequest {
  std::string path;
  absl::Duration duration = absl::Seconds(5);
};

// These two serve until they are interrupted.
absl::Status RunMaster(const MasterOptions& options, Console& console);
absl::Status RunWorker(const WorkerOptions& options, Console& console);

absl::Status ShowAuthority(const Credentials& credentials, Console& console);
absl::Status ShowStatus(const ClientOptions& options, Console& console);
// Repeats until it is interrupted, even while the master is down.
absl::Status WatchStatus(const ClientOptions& options, absl::Duration interval, Console& console);
absl::Status RecordTrace(const TraceRequest& request, const ClientOptions& options,
                         Console& console);
absl::Status SendFile(const FileTransfer& transfer, const WorkerOptions& options, Console& console);
absl::Status ReceiveFile(const FileTransfer& transfer, const WorkerOptions& options,
                         Console& console);
absl::Status PublishModel(const ModelTransfer& transfer, const WorkerOptions& options,
                          Console& console);
absl::Status FetchModel(const ModelTransfer& transfer, const WorkerOptions& options,
                        Console& console);
// Reads the sys and proc folders under `root`. Its trials use `options`.
absl::Status RunDoctor(const std::string& root, const WorkerOptions& options, Console& console);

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

struct BenchRequest {
  bench::Plan plan;
  bool no_staging = false;
  std::optional<int> processes;
  std::vector<std::string> workers;
  std::string baseline;
  double tolerance = 0.2;
  std::string csv;
  std::string html;
};

// Measures a launcher's ranks if it is one of several, or else the workers of `options.master` if
// that is set, or else processes of its own.
absl::Status RunBenchCommand(BenchRequest request, WorkerOptions options, Console& console);

// The main function of each such child process.
absl::Status RunBenchChild(const std::string& master, int rank, const Console& console);

}  // namespace tensorferry
