#include "control/storage/journal.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "base/log.h"
#include "base/system.h"
#include "control/master/request_log.h"

namespace tensorferry {
namespace {

constexpr int kApplicationId = 0x54466572;
constexpr int kResponsesKept = 100;
constexpr char kBadRow[] = "a row does not match its checksum";

// Each `row` is a message of proto/journal.proto after its checksum, since SQLite has none.
constexpr char kSchema[] = R"(
  CREATE TABLE sessions (id INTEGER PRIMARY KEY, version INTEGER NOT NULL, row BLOB NOT NULL);
  CREATE TABLE members (session INTEGER, id INTEGER, row BLOB NOT NULL, PRIMARY KEY (session, id));
  CREATE TABLE requests (number INTEGER PRIMARY KEY, row BLOB NOT NULL);
  CREATE TABLE responses (number INTEGER PRIMARY KEY, row BLOB NOT NULL);
)";

// Made where they are missing, so a file without them has no graphs, datasets or jobs.
constexpr char kOptionalTables[] = R"(
  CREATE TABLE IF NOT EXISTS graphs
      (session INTEGER, version INTEGER, row BLOB NOT NULL, PRIMARY KEY (session, version));
  CREATE TABLE IF NOT EXISTS records (owner INTEGER, kind INTEGER, number INTEGER,
      row BLOB NOT NULL, PRIMARY KEY (owner, kind, number));
)";

std::string Seal(const google::protobuf::MessageLite& message) {
  const std::string bytes = message.SerializeAsString();
  const uint64_t checksum = Fnv1aHash(bytes);
  return std::string(reinterpret_cast<const char*>(&checksum), sizeof(checksum)) + bytes;
}

bool Unseal(std::string_view row, google::protobuf::MessageLite& message) {
  uint64_t checksum = 0;
  if (row.size() < sizeof(checksum)) return false;
  std::memcpy(&checksum, row.data(), sizeof(checksum));
  row.remove_prefix(sizeof(checksum));
  return Fnv1aHash(row) == checksum && message.ParseFromString(std::string(row));
}

}  // namespace

class Journal::Statement {
 public:
  template <typename... Values>
  Statement(const Journal& journal, const char* sql, const Values&... values)
      : journal_(journal),
        code_(sqlite3_prepare_v2(journal.database_, sql, -1, &handle_, nullptr)) {
    (Bind(values), ...);
  }
  ~Statement() { sqlite3_finalize(handle_); }
  Statement(const Statement&) = delete;
  Statement& operator=(const Statement&) = delete;

  // Whether there is another row. If not, see status().
  bool Next() {
    if (code_ == SQLITE_OK || code_ == SQLITE_ROW) code_ = sqlite3_step(handle_);
    return code_ == SQLITE_ROW;
  }
  absl::Status status() const {
    return code_ == SQLITE_ROW || code_ == SQLITE_DONE ? absl::OkStatus() : journal_.Explain(code_);
  }
  absl::Status Run() { return Next(), status(); }

  uint64_t Number(int column) const { return sqlite3_column_int64(handle_, column); }
  std::string_view Bytes(int column) const {
    const auto* data = static_cast<const char*>(sqlite3_column_blob(handle_, column));
    return {data, static_cast<size_t>(sqlite3_column_bytes(handle_, column))};
  }

 private:
  void Bind(uint64_t number) {
    if (code_ != SQLITE_OK) return;
    code_ = sqlite3_bind_int64(handle_, ++bound_, static_cast<int64_t>(number));
  }
  void Bind(const google::protobuf::MessageLite& message) {
    if (code_ != SQLITE_OK) return;
    const std::string row = Seal(message);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    code_ = sqlite3_bind_blob64(handle_, ++bound_, row.data(), row.size(), SQLITE_TRANSIENT);
  }

  const Journal& journal_;
  sqlite3_stmt* handle_ = nullptr;
  int code_;
  int bound_ = 0;
};

template <typename... Values>
absl::Status Journal::Run(const char* sql, const Values&... values) {
  return Statement(*this, sql, values...).Run();
}

// Opening.

absl::StatusOr<std::unique_ptr<Journal>> Journal::Open(const std::string& folder,
                                                       Transaction& stored) {
  std::error_code error;
  const std::filesystem::path place = std::filesystem::absolute(folder, error);
  if (!error && std::filesystem::create_directories(place, error)) chmod(place.c_str(), 0700);
  if (error) {
    return Error(absl::StatusCode::kFailedPrecondition, "cannot make the state folder ",
                 Quoted(folder), ": ", error.message());
  }
  auto journal = std::make_unique<Journal>(place / "master.sqlite");
  if (!std::filesystem::exists(journal->path_, error)) {
    FERRY_RETURN_IF_ERROR(Create(journal->path_));
    journal->is_new_ = true;
  }
  FERRY_RETURN_IF_ERROR(journal->Connect(/*is_new=*/false));
  FERRY_RETURN_IF_ERROR(journal->Read(stored));
  FERRY_RETURN_IF_ERROR(journal->Execute(kOptionalTables));
  FERRY_RETURN_IF_ERROR(journal->ReadRecords(stored.records));
  return journal;
}

// The file gets its name only once it is complete, so an empty one is always a damaged one.
absl::Status Journal::Create(const std::string& path) {
  std::string draft = path + ".new-XXXXXX";
  // Only its owner may read it: it holds the workers' keys.
  if (!FileDescriptor(mkostemp(draft.data(), O_CLOEXEC)).valid()) {
    return ErrnoError("cannot make " + Quoted(path));
  }
  absl::Status status = Journal(draft).Connect(/*is_new=*/true);
  // A link leaves in place what another master has made meanwhile.
  if (status.ok() && link(draft.c_str(), path.c_str()) != 0 && errno != EEXIST &&
      rename(draft.c_str(), path.c_str()) != 0) {
    status = ErrnoError("cannot make " + Quoted(path));
  }
  unlink(draft.c_str());
  return status;
}

Journal::~Journal() {
  if (!backlog_.empty()) Write({}).IgnoreError();
  sqlite3_close(database_);
}

absl::Status Journal::Connect(bool is_new) {
  const int code = sqlite3_open_v2(path_.c_str(), &database_, SQLITE_OPEN_READWRITE, nullptr);
  if (code != SQLITE_OK) return Explain(code);
  if (sqlite3_db_readonly(database_, "main") == 1) return Explain(SQLITE_READONLY);
  sqlite3_busy_timeout(database_, 500);  // A master that was just killed may still have the lock.
  // No write-ahead log: SQLite drops a damaged one's transactions without a word.
  FERRY_RETURN_IF_ERROR(
      Execute("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE"));
  FERRY_RETURN_IF_ERROR(
      is_new ? Execute(absl::StrCat(kSchema, "PRAGMA application_id = ", kApplicationId,
                                    "; PRAGMA user_version = ", kSchemaVersion))
             : CheckFile());
  return Execute("COMMIT");
}

absl::Status Journal::CheckFile() {
  Statement header(*this, "SELECT * FROM pragma_application_id, pragma_user_version");
  FERRY_RETURN_IF_ERROR(header.Run());
  if (header.Number(0) != kApplicationId) return Damaged("it is empty, or is not a master's");
  if (header.Number(1) != kSchemaVersion) {
    return Error(absl::StatusCode::kFailedPrecondition, Quoted(path_), " has schema version ",
                 header.Number(1), " and this release reads ", kSchemaVersion,
                 "; run the release that wrote it, or a newer one");
  }
  Statement check(*this, "PRAGMA integrity_check(1)");
  FERRY_RETURN_IF_ERROR(check.Run());
  return check.Bytes(0) == "ok" ? absl::OkStatus() : Damaged(check.Bytes(0));
}

absl::Status Journal::Read(Transaction& stored) {
  absl::Status bad_row = Damaged(kBadRow);
  std::map<uint64_t, SessionChange> sessions;
  Statement session(*this, "SELECT id, version, row FROM sessions");
  while (session.Next()) {
    SessionChange change{session.Number(0), session.Number(1), v1::StoredSession()};
    if (!Unseal(session.Bytes(2), *change.created) || change.created->id() != change.session_id) {
      return bad_row;
    }
    sessions[change.session_id] = change;
  }
  FERRY_RETURN_IF_ERROR(session.status());

  Statement member(*this, "SELECT row FROM members");
  for (v1::StoredMember row; member.Next();) {
    if (!Unseal(member.Bytes(0), row)) return bad_row;
    if (!sessions.contains(row.session_id())) return Damaged("a member's session is missing");
    sessions[row.session_id()].members.push_back(row);
  }
  FERRY_RETURN_IF_ERROR(member.status());

  Statement has_graphs(*this, "SELECT 1 FROM sqlite_master WHERE name = 'graphs'");
  if (has_graphs.Next()) {
    Statement graph(*this, "SELECT row FROM graphs ORDER BY session, version");
    for (v1::StoredNodes row; graph.Next();) {
      if (!Unseal(graph.Bytes(0), row)) return bad_row;
      if (!sessions.contains(row.session_id())) return Damaged("a graph's session is missing");
      std::vector<v1::PlacedNode>& nodes = sessions[row.session_id()].nodes;
      nodes.insert(nodes.end(), row.nodes().begin(), row.nodes().end());
    }
    FERRY_RETURN_IF_ERROR(graph.status());
  }
  FERRY_RETURN_IF_ERROR(has_graphs.status());
  for (auto& [id, change] : sessions) stored.changes.push_back(std::move(change));

  Statement request(*this,
                    "SELECT coalesce(responses.row, requests.row) FROM requests "
                    "LEFT JOIN responses USING (number) ORDER BY number");
  while (request.Next()) {
    if (!Unseal(request.Bytes(0), stored.requests.emplace_back())) return bad_row;
  }
  return request.status();
}

absl::Status Journal::ReadRecords(std::vector<Record>& records) {
  Statement select(*this, "SELECT row FROM records ORDER BY owner, kind, number");
  while (select.Next()) {
    auto record = std::make_shared<v1::StoredRecord>();
    if (!Unseal(select.Bytes(0), *record)) return Damaged(kBadRow);
    records.push_back(std::move(record));
  }
  return select.status();
}

// Writing.

absl::Status Journal::Write(const Transaction& transaction) {
  absl::Status status = [&] {
    FERRY_RETURN_IF_ERROR(Execute("BEGIN"));
    for (const Transaction* part : {&std::as_const(backlog_), &transaction}) {
      for (const SessionChange& change : part->changes) FERRY_RETURN_IF_ERROR(Store(change));
      FERRY_RETURN_IF_ERROR(Store(part->requests));
    }
    FERRY_RETURN_IF_ERROR(StoreRecords(transaction));
    return Execute("COMMIT");
  }();
  if (!status.ok()) {
    Execute("ROLLBACK").IgnoreError();  // After some errors SQLite has done so itself.
    return status;
  }
  backlog_ = {};
  if (std::exchange(next_try_, std::nullopt))
    Log(LogLevel::kWarning, Quoted(path_), " is up to date again");
  return status;
}

void Journal::WriteEventually(const Transaction& transaction) {
  auto& changes = backlog_.changes;
  auto& requests = backlog_.requests;
  changes.insert(changes.end(), transaction.changes.begin(), transaction.changes.end());
  requests.insert(requests.end(), transaction.requests.begin(), transaction.requests.end());
  if (requests.size() > 2 * RequestLog::kWindow) {
    requests.erase(requests.begin(), requests.end() - RequestLog::kWindow);
  }
  if (!transaction.requests.empty() && !next_try_) Tick(Now());
}

void Journal::Tick(Instant now) {
  if (backlog_.empty() || now < next_try_.value_or(now)) return;
  const absl::Status status = Write({});
  if (status.ok()) return;
  if (!next_try_) Log(LogLevel::kError, status.message(), "; the master keeps trying");
  next_try_ = now + std::chrono::seconds(1);
}

absl::Status Journal::Store(const SessionChange& change) {
  const uint64_t id = change.session_id;
  if (change.ended) {
    FERRY_RETURN_IF_ERROR(Run("DELETE FROM members WHERE session = ?", id));
    FERRY_RETURN_IF_ERROR(Run("DELETE FROM graphs WHERE session = ?", id));
    return Run("DELETE FROM sessions WHERE id = ?", id);
  }
  for (const v1::StoredMember& member : change.members) {
    FERRY_RETURN_IF_ERROR(
        Run("REPLACE INTO members VALUES (?, ?, ?)", id, member.member().id(), member));
  }
  if (change.departure) {
    FERRY_RETURN_IF_ERROR(
        Run("DELETE FROM members WHERE session = ? AND id = ?", id, change.departure->member_id));
  }
  if (!change.nodes.empty()) {
    v1::StoredNodes row;
    row.set_session_id(id);
    row.mutable_nodes()->Add(change.nodes.begin(), change.nodes.end());
    FERRY_RETURN_IF_ERROR(Run("INSERT INTO graphs VALUES (?, ?, ?)", id, change.version, row));
  }
  if (change.created) {
    return Run("INSERT INTO sessions VALUES (?, ?, ?)", id, change.version, *change.created);
  }
  return Run("UPDATE sessions SET version = ? WHERE id = ?", change.version, id);
}

absl::Status Journal::StoreRecords(const Transaction& transaction) {
  for (const Record& record : transaction.records) {
    FERRY_RETURN_IF_ERROR(Run("REPLACE INTO records VALUES (?, ?, ?, ?)", record->owner(),
                              record->kind_case(), record->number(), *record));
  }
  for (const uint64_t owner : transaction.erased_owners) {
    FERRY_RETURN_IF_ERROR(Run("DELETE FROM records WHERE owner = ?", owner));
  }
  return absl::OkStatus();
}

// A response that lists a session's members may be large, so fewer of those are kept.
absl::Status Journal::Store(const std::vector<v1::StoredRequest>& requests) {
  if (requests.empty()) return absl::OkStatus();
  for (const v1::StoredRequest& request : requests) {
    if (request.id() == 0) continue;
    v1::StoredRequest brief = request;
    if (!request.response().empty()) brief.clear_response();
    FERRY_RETURN_IF_ERROR(Run("INSERT INTO requests (row) VALUES (?)", brief));
    if (request.response().empty()) continue;
    FERRY_RETURN_IF_ERROR(Run("INSERT INTO responses VALUES (last_insert_rowid(), ?)", request));
  }
  return Execute(
      absl::StrCat("DELETE FROM requests WHERE number <= (SELECT max(number) FROM requests) - ",
                   RequestLog::kWindow,
                   "; DELETE FROM responses WHERE number <= "
                   "(SELECT number FROM responses ORDER BY number DESC LIMIT 1 OFFSET ",
                   kResponsesKept, ")"));
}

// Errors.

absl::Status Journal::Execute(const std::string& sql) {
  const int code = sqlite3_exec(database_, sql.c_str(), nullptr, nullptr, nullptr);
  return code == SQLITE_OK ? absl::OkStatus() : Explain(code);
}

absl::Status Journal::Explain(int code) const {
  switch (code) {
    case SQLITE_BUSY:
      return Error(absl::StatusCode::kFailedPrecondition, "another master is using ", Quoted(path_),
                   "; each needs a state folder of its own");
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
    case SQLITE_ERROR:  // The statements are right, so the tables are not.
      return Damaged(sqlite3_errmsg(database_));
    case SQLITE_FULL:
      return Error(absl::StatusCode::kResourceExhausted, "cannot write ", Quoted(path_),
                   ": the disk is full");
    default:
      const int cause = sqlite3_system_errno(database_);
      return Error(absl::StatusCode::kFailedPrecondition, "cannot use ", Quoted(path_), ": ",
                   sqlite3_errstr(code), cause == 0 ? "" : ": ",
                   cause == 0 ? "" : std::generic_category().message(cause));
  }
}

absl::Status Journal::Damaged(std::string_view how) const {
  return Error(
      absl::StatusCode::kDataLoss, Quoted(path_), " is damaged (", Printable(how),
      "). It was left as it is: restore a copy, or move it away to start with no sessions");
}

}  // namespace tensorferry
