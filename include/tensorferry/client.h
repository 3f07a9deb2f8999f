#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/graph.h"
#include "tensorferry/job.h"
#include "tensorferry/options.h"
#include "tensorferry/path.h"
#include "tensorferry/trace.h"

namespace tensorferry {

struct SessionInfo {
  std::string name;
  uint64_t version = 0;  // Rises by one with each extension, join and departure.
  std::vector<std::string> members;
  uint64_t nodes = 0;  // Of its graph.
  // Only Describe fills these in. The steps' callers report them with their heartbeats.
  uint64_t steps = 0;
  uint64_t failed_steps = 0;
  std::vector<absl::Duration> step_latencies = {};  // Of the last 1,000 steps, oldest first.
};

struct OpInfo {
  // The first five are as in Op.
  std::string name;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  bool on_host = false;
  bool on_gpu = false;
  std::vector<std::string> workers;  // None for a built-in op, which every worker has.
  std::string kind = "kernel";       // Or "source" or "sink".
};

struct LinkInfo {
  std::string peer;
  Path path;
};

struct WorkerInfo {
  std::string name;
  std::string address;
  std::vector<std::string> devices;
  bool lame_duck = false;
  // The worker itself is asked for the rest; `reachable` says whether it answered.
  absl::Status reachable;
  std::vector<std::string> sessions;
  std::vector<LinkInfo> links;
};

// Something that has begun and not ended. The texts are for people, and may change.
struct WaitInfo {
  std::string worker;
  std::string session;
  std::string what;   // Such as `receive "x" from /job:a/replica:0/task:0`.
  std::string cause;  // Such as "no such message has been sent".
  absl::Duration waited;
};

// In the next four, a `name` or `pool` has \xNN for control characters and for what is not UTF-8,
// and a list of workers has at most 100.

// A version that some worker offers.
struct PublicationInfo {
  std::string session;
  std::string name;
  int64_t version = 0;
  uint64_t bytes = 0;                   // Publishers of the same shards count once.
  std::vector<std::string> publishers;  // Those that still hold it.
  uint64_t missing_publishers = 0;      // How many have yet to publish it.
  std::vector<std::string> servers;     // Readers that serve it.
  std::vector<std::string> readers;     // Those that have fetched it.
  uint64_t reader_count = 0;
  // These two are from the publishers and servers that answered.
  std::vector<std::string> reading;
  uint64_t bytes_sent = 0;
  absl::Duration age;
};

struct PoolInfo {
  std::string worker;
  std::string session;
  std::string name;
  uint64_t blocks = 0;
  uint64_t bytes = 0;
  uint64_t leases = 0;
};

struct LeaseInfo {
  std::string worker;  // The pool's owner.
  std::string session;
  std::string pool;
  std::string id;  // Enough of its ticket to tell it from others, and too little to use it.
  uint64_t blocks = 0;
  std::vector<std::string> holders;  // Those that have claimed or used it, and not released it.
  bool claimed = false;
  absl::Duration age;
};

// A message that has reached `worker`, and that no receive has taken.
struct MessageInfo {
  std::string worker;
  std::string session;
  std::string source;
  std::string name;
  int64_t step = 0;
  uint64_t bytes = 0;
  absl::Duration age;
};

struct ClusterInfo {
  std::vector<WorkerInfo> workers;
  std::vector<SessionInfo> sessions;
  // Longest first: up to 100 from each worker, and as many from the master.
  std::vector<WaitInfo> waits;
  uint64_t waiting = 0;  // How many there are in all.

  std::vector<PublicationInfo> versions;  // The oldest 1,000, oldest first.
  // Up to 100 of each from each worker. Leases and messages are oldest first.
  std::vector<PoolInfo> pools;
  std::vector<LeaseInfo> leases;
  std::vector<MessageInfo> unreceived;
  // Of all, listed or not.
  uint64_t version_count = 0;
  uint64_t pool_count = 0;
  uint64_t lease_count = 0;
  uint64_t unreceived_count = 0;
  uint64_t unreceived_bytes = 0;
};

struct ClientOptions;

namespace internal {
TENSORFERRY_API ClientOptions ClientDefaults();
}  // namespace internal

// A member that you leave out takes its TENSORFERRY_* variable, if that is set.
struct ClientOptions {
  std::string master = internal::ClientDefaults().master;
  // Calls wait this long for an absent master. Unset: kDefaultTimeout.
  absl::Duration timeout = internal::ClientDefaults().timeout;
  Credentials credentials = Credentials::FromEnvironment();
  // With neither a token nor TLS, trusts a master and workers of the host's other users.
  bool insecure = internal::ClientDefaults().insecure;
};

struct ResetOptions {
  std::vector<std::string> containers = {};  // Unset: the default container, "".
  std::vector<std::string> filters = {};     // Unset: every device.
};

// Blocking calls to the master, for a program that need not be a worker. Any thread may call it.
class TENSORFERRY_API Client {
 public:
  static absl::StatusOr<Client> Connect(const ClientOptions& options);

  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;
  ~Client();

  // Makes a session of the workers that match the filters, or without filters of all, once each
  // has answered. This client holds it open for as long as the client lives.
  absl::StatusOr<SessionInfo> CreateSession(std::string_view name,
                                            const SessionOptions& session = {},
                                            const CallOptions& options = {});
  // Adds the workers that match `filters`. ABORTED unless `version` is the current one.
  absl::StatusOr<SessionInfo> ExtendSession(std::string_view name, uint64_t version,
                                            const std::vector<std::string>& filters,
                                            const CallOptions& options = {});
  // The same two, with nodes for the session's graph. A constant of 4 KiB or more needs a worker to
  // carry it: see Session::Extend.
  absl::StatusOr<SessionInfo> CreateSessionWithGraph(std::string_view name, const Graph& graph,
                                                     const SessionOptions& session = {},
                                                     const CallOptions& options = {});
  absl::StatusOr<SessionInfo> ExtendSessionWithGraph(std::string_view name, uint64_t version,
                                                     const Graph& graph,
                                                     const std::vector<std::string>& filters = {},
                                                     const CallOptions& options = {});
  absl::Status CloseSession(std::string_view name, const CallOptions& options = {});
  // Clears resource containers on the matching devices, and closes their workers' sessions: without
  // filters, every session.
  absl::Status Reset(const ResetOptions& reset = {}, const CallOptions& options = {});

  // The full names of a session's devices, or without a session of all.
  absl::StatusOr<std::vector<std::string>> ListDevices(std::string_view session = {},
                                                       const CallOptions& options = {});
  // Likewise the ops that graphs and jobs can use, by name.
  absl::StatusOr<std::vector<OpInfo>> ListOps(std::string_view session = {},
                                              const CallOptions& options = {});
  absl::StatusOr<ClusterInfo> Describe(const CallOptions& options = {});
  // Returns once the master and its workers record transfers, steps and tasks, for one timeline at
  // `path` that Perfetto opens. Later workers are included. One trace records at a time.
  absl::StatusOr<Trace> StartTrace(const std::string& path, const CallOptions& options = {});

  // Repeatable with the same contents; with others, a name in use is ALREADY_EXISTS.
  absl::Status CreateDataset(std::string_view name, const Dataset& dataset,
                             const CallOptions& options = {});
  absl::StatusOr<Dataset> ReadDataset(std::string_view name, const CallOptions& options = {});
  absl::StatusOr<std::vector<DatasetInfo>> ListDatasets(const CallOptions& options = {});
  // Deletes no file. It fails while a running job reads the dataset.
  absl::Status DeleteDataset(std::string_view name, const CallOptions& options = {});

  // If the same job is running under that name, it is returned, so every rank may submit it. An
  // ended job gives up its name.
  absl::StatusOr<JobInfo> SubmitJob(std::string_view dataset, const JobOptions& job = {},
                                    const CallOptions& options = {});
  absl::StatusOr<JobInfo> DescribeJob(std::string_view name, const CallOptions& options = {});
  // The running jobs and the last 100 others, oldest first, without `workers` and `skipped_tasks`.
  absl::StatusOr<std::vector<JobInfo>> ListJobs(const CallOptions& options = {});
  // Waits until the job has ended. ABORTED unless it has succeeded.
  absl::StatusOr<JobInfo> WaitJob(std::string_view name, const CallOptions& options = {});
  // A job that has ended stays as it is.
  absl::StatusOr<JobInfo> CancelJob(std::string_view name, const CallOptions& options = {});

  // Waits until there are lame ducks, calls `hook` with their names on this thread, and tells them
  // to go unless it fails. Their sessions work while it runs, so it can save a checkpoint.
  using Hook = std::function<absl::Status(const std::vector<std::string>& lame_ducks)>;
  absl::Status Coordinate(const Hook& hook, const CallOptions& options = {});
  // The worker drains and stops. On an insecure master these two need a caller on loopback.
  absl::Status ShutdownWorker(std::string_view name, const CallOptions& options = {});
  absl::Status ShutdownMaster(const CallOptions& options = {});

 private:
  class Impl;
  explicit Client(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
