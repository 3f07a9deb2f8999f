#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/job.h"
#include "tensorferry/op.h"
#include "tensorferry/options.h"
#include "tensorferry/path.h"
#include "tensorferry/session.h"

namespace tensorferry {

class WorkerRuntime;

// Options for Worker::Shutdown.
struct ShutdownOptions {
  // Whether the lame duck goes on working until a coordinator tells it to go: see
  // Client::Coordinate.
  bool wait_for_coordinator = false;
  absl::Duration coordinator_timeout = absl::Seconds(60);
  // How long the transfers under way then get to finish.
  absl::Duration drain_timeout = absl::Seconds(10);
};

struct WorkerOptions;

namespace internal {
TENSORFERRY_API WorkerOptions WorkerDefaults();
}  // namespace internal

// A member that you leave out takes the TENSORFERRY_* variable of the `worker` command's flag, if
// that is set. Giving `rdma`, `gpu`, `credentials` or `shutdown` replaces all of its variables.
struct WorkerOptions {
  // "/job:J/replica:R/task:T", "J/T" or "J/R/T".
  std::string name = internal::WorkerDefaults().name;
  // "HOST:PORT", or "HOST" for the default port.
  std::string master = internal::WorkerDefaults().master;
  Transport transport = internal::WorkerDefaults().transport;  // Unset: kAuto.
  // For Start, and for every later call that names none. Unset: kDefaultTimeout.
  absl::Duration timeout = internal::WorkerDefaults().timeout;

  // Where the control service listens. Unset: a free port on the address that routes to the master.
  std::string listen = internal::WorkerDefaults().listen;
  // What peers dial, if not `listen`. "%port%" stands for the bound port.
  std::string advertise = internal::WorkerDefaults().advertise;
  // The network interfaces for tensors over TCP, by name or address, such as "eth0" or "eth0,eth1".
  // Unset: the one that routes to the master.
  std::string data_interface = internal::WorkerDefaults().data_interface;
  // The ports that it may take where none is named, such as "7500-7599": one each for control,
  // tensors over TCP, and metrics. Unset: any.
  std::string ports = internal::WorkerDefaults().ports;
  // Where to serve Prometheus's metrics, in plain HTTP: "HOST:PORT", or "HOST" for a free port.
  std::string metrics = internal::WorkerDefaults().metrics;
  RdmaOptions rdma = internal::WorkerDefaults().rdma;
  GpuOptions gpu = internal::WorkerDefaults().gpu;
  Credentials credentials = Credentials::FromEnvironment();
  // With neither a token nor mutual TLS, trusts the host's other users, and allows listening beyond
  // loopback. The built-in sources and sink then need `data_dirs`.
  bool insecure = internal::WorkerDefaults().insecure;
  // Unset: with a token or TLS, TCP is encrypted and RDMA is not. True needs one of those, and
  // refuses RDMA. False leaves tensors' bytes in clear on links whose other end says the same.
  std::optional<bool> encrypt = internal::WorkerDefaults().encrypt;

  // The worker stops once the master has been silent for this long. Unset: never.
  absl::Duration watchdog = internal::WorkerDefaults().watchdog;
  ShutdownOptions shutdown = internal::WorkerDefaults().shutdown;

  // Messages smaller than this are sent without waiting for their receive; 0 turns that off.
  size_t eager_limit = (size_t{32} << 10) + 1;
  // Bytes of unreceived messages that this worker holds for each sender in each session.
  size_t receive_budget = size_t{4} << 20;
  // The most bytes that one receive allocates.
  size_t allocation_limit = size_t{256} << 30;

  // What graphs and jobs may run here besides the built-in ops, and paths of plug-ins with more.
  std::vector<Op> ops = {};
  std::vector<std::string> plugins = internal::WorkerDefaults().plugins;
  // Whether it runs jobs' tasks. Unset: if it has a source or sink of its own.
  std::optional<bool> run_tasks = internal::WorkerDefaults().run_tasks;
  // The folders in which the built-in sources and sink may work. Unset: all.
  std::vector<std::string> data_dirs = internal::WorkerDefaults().data_dirs;

  std::stop_token cancel = {};  // Ends Start's wait for the master.
};

struct JoinOptions {
  // Waits until at least this many workers of each job have joined, the caller included.
  std::map<std::string, int> wait_for = {};
  std::optional<absl::Duration> timeout = {};
  SessionOptions create = {};  // Used only if the session does not exist yet.
  std::stop_token cancel = {};
};

// Keeps memory registered for as long as it or a copy of it lives.
class RegisteredMemory {
 public:
  RegisteredMemory() = default;

 private:
  friend class Worker;
  explicit RegisteredMemory(std::shared_ptr<void> registration)
      : registration_(std::move(registration)) {}

  std::shared_ptr<void> registration_;
};

// One end of transfers, usually one to a process. Dropping it stops it. Any thread may call it.
class TENSORFERRY_API Worker {
 public:
  // Returns once registered, retrying an absent master until the timeout.
  static absl::StatusOr<Worker> Start(const WorkerOptions& options);

  Worker(Worker&&) noexcept;
  Worker& operator=(Worker&&) noexcept;
  ~Worker();

  const std::string& name() const;             // In full: "/job:J/replica:R/task:T".
  const std::string& address() const;          // What peers dial.
  const std::string& metrics_address() const;  // What Prometheus dials; empty if it serves none.

  // Creates the session or attaches to it.
  absl::StatusOr<Session> Join(std::string_view session, const JoinOptions& options = {});

  // Becomes one of a job's consumers. It waits for a job that has not been submitted yet.
  absl::StatusOr<Consumer> Consume(std::string_view job, const ConsumeOptions& options = {});

  // An uninitialised tensor in host memory that peers on this host map, so that a large transfer
  // from it takes one copy instead of two. It may outlive the worker. A forked child shares it.
  absl::StatusOr<Tensor> Empty(DType dtype, const Dims& shape);

  // Registers the memory under `tensor` for RDMA once, for every transfer that lies inside it.
  // Drop the result before freeing the memory. Without RDMA it does nothing.
  absl::StatusOr<RegisteredMemory> Register(const TensorView& tensor);

  // Begins to stop gracefully, as on SIGTERM, and returns at once. The worker turns lame duck, may
  // wait for its coordinator, refuses new transfers, lets the others finish, and stops. Repeatable.
  void Shutdown();
  // Cancels what is under way, leaves every session and unregisters. Repeatable. In a future's
  // callback it returns without waiting: see AwaitStop.
  void Stop();
  // Whether the worker stopped within `timeout`.
  bool AwaitStop(absl::Duration timeout = absl::InfiniteDuration()) const;
  // OK unless the watchdog stopped it.
  absl::Status failure() const;

 private:
  explicit Worker(std::shared_ptr<WorkerRuntime> runtime);

  std::shared_ptr<WorkerRuntime> runtime_;
};

}  // namespace tensorferry
