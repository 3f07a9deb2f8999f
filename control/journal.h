#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "control/session_record.h"
#include "proto/journal.pb.h"

struct sqlite3;

namespace tensorferry {

// Changes that are stored together or not at all.
struct Transaction {
  bool empty() const { return changes.empty() && requests.empty(); }

  std::vector<SessionChange> changes = {};
  std::vector<v1::StoredRequest> requests = {};
};

// A master's sessions in its state folder, which one master has at a time. Not thread-safe.
class Journal {
 public:
  static constexpr int kSchemaVersion = 1;

  // Fills `stored` with what makes every session anew. An error leaves what is there as it was.
  static absl::StatusOr<std::unique_ptr<Journal>> Open(const std::string& folder,
                                                       Transaction& stored);
  explicit Journal(std::string path) : path_(std::move(path)) {}
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  // Whether no master has had the folder before.
  bool is_new() const { return is_new_; }

  // On disk once it returns OK. After an error, it never will be.
  absl::Status Write(const Transaction& transaction);
  // For what has happened whether or not it can be stored. Requests are tried at once. Changes wait
  // for the next tick or write, so that many deaths cost one flush.
  void WriteEventually(const Transaction& transaction);
  void Tick(Instant now);

 private:
  class Statement;

  static absl::Status Create(const std::string& path);
  absl::Status Connect(bool is_new);
  absl::Status CheckFile();
  absl::Status Read(Transaction& stored);
  absl::Status Store(const SessionChange& change);
  absl::Status Store(const std::vector<v1::StoredRequest>& requests);
  absl::Status Execute(const std::string& sql);
  absl::Status Explain(int code) const;
  absl::Status Damaged(std::string_view how) const;

  const std::string path_;
  sqlite3* database_ = nullptr;
  bool is_new_ = false;
  Transaction backlog_;
  std::optional<Instant> next_try_;  // Set while the backlog cannot be written.
};

}  // namespace tensorferry
