#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "control/sessions/session_record.h"
#include "proto/journal.pb.h"

struct sqlite3;

namespace tensorferry {

// Shared, so that a long list of tasks is in memory once.
using Record = std::shared_ptr<const v1::StoredRecord>;

// Changes that are stored together or not at all.
struct Transaction {
  bool empty() const {
    return changes.empty() && requests.empty() && erased_owners.empty() && records.empty();
  }

  std::vector<SessionChange> changes = {};
  std::vector<v1::StoredRequest> requests = {};
  // Of datasets and jobs, and only for Write. Stored ones come in order of owner, kind and number.
  std::vector<Record> records = {};
  std::vector<uint64_t> erased_owners = {};
};

// A master's state folder, which one master has at a time. Not thread-safe.
class Journal {
 public:
  static constexpr int kSchemaVersion = 1;

  // Fills `stored` with what makes the state anew. An error leaves what is there as it was.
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

  // The error for stored contents that make no sense.
  absl::Status Damaged(std::string_view how) const;

 private:
  class Statement;

  static absl::Status Create(const std::string& path);
  absl::Status Connect(bool is_new);
  absl::Status CheckFile();
  absl::Status Read(Transaction& stored);
  absl::Status ReadRecords(std::vector<Record>& records);
  absl::Status StoreRecords(const Transaction& transaction);
  absl::Status Store(const SessionChange& change);
  absl::Status Store(const std::vector<v1::StoredRequest>& requests);
  // Runs one statement with `values` bound to it. Execute runs any number, without values.
  template <typename... Values>
  absl::Status Run(const char* sql, const Values&... values);
  absl::Status Execute(const std::string& sql);
  absl::Status Explain(int code) const;

  const std::string path_;
  sqlite3* database_ = nullptr;
  bool is_new_ = false;
  Transaction backlog_;
  std::optional<Instant> next_try_;  // Set while the backlog cannot be written.
};

}  // namespace tensorferry
