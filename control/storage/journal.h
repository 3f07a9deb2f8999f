#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "control/sessions/session_record.h"
#include "proto/journal.pb.h"

struct sqlite3;

namespace tensorferry {

// One stored part of a dataset or job. It is shared, so a long task list is in memory once.
using Record = std::shared_ptr<const v1::StoredRecord>;

// Changes that are stored together or not at all.
struct Transaction {
  bool empty() const {
    return changes.empty() && requests.empty() && erased_owners.empty() && records.empty();
  }

  std::vector<SessionChange> changes = {};
  std::vector<v1::StoredRequest> requests = {};
  // These two are for datasets and jobs, and only Write stores them. Open gives the records in
  // order of owner, kind and number.
  std::vector<Record> records = {};
  std::vector<uint64_t> erased_owners = {};
};

// The SQLite database in a master's state folder, which one master can open at a time. SessionTable
// owns it, and the JobService shares it. It runs under the master's mutex.
class Journal {
 public:
  static constexpr int kSchemaVersion = 1;

  // Fills `stored` with the changes that rebuild the state. After an error the file is unchanged.
  static absl::StatusOr<std::unique_ptr<Journal>> Open(const std::string& folder,
                                                       Transaction& stored);
  explicit Journal(std::string path) : path_(std::move(path)) {}
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  // Whether no master has had the folder before.
  bool is_new() const { return is_new_; }

  // The transaction is on disk if this returns OK, and never will be otherwise.
  absl::Status Write(const Transaction& transaction);
  // For changes that have taken effect, stored or not. Requests are written at once if possible.
  // Changes wait for the next tick or write, so that many deaths cost one flush.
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
