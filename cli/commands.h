// What each subcommand does once its arguments are parsed.
#pragma once

#include <optional>
#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include <nlohmann/json.hpp>

#include "tensorferry/tensorferry.h"

namespace tensorferry {

// Where a command's result goes, and what interrupts it.
class Console {
 public:
  Console(bool json, std::stop_token interrupt) : json_(json), interrupt_(std::move(interrupt)) {}

  bool json() const { return json_; }
  const std::stop_token& interrupt() const { return interrupt_; }

  // Prints one of the two, at once. With --json, a command prints one object.
  void Report(const std::string& text, const nlohmann::ordered_json& object);
  // Prints nothing with --json.
  void Say(const std::string& text) const;
  void ReportError(const absl::Status& status);

 private:
  const bool json_;
  const std::stop_token interrupt_;
  bool reported_ = false;
};

// How --json shows a failure.
nlohmann::ordered_json ErrorObject(const absl::Status& status);

struct FileTransfer {
  std::string path;
  std::string peer;
  std::string session = "files";
};

struct ModelTransfer {
  std::string path;
  std::string name;  // Of the publication.
  std::optional<int64_t> version;
  std::optional<int> readers;  // After how many it stops serving.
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

absl::Status ShowStatus(const ClientOptions& options, Console& console);
// Until it is interrupted, and through the master's absences.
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

}  // namespace tensorferry
