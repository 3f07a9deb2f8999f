#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "perf/bench/protocol.h"
#include "tensorferry/master.h"
#include "tensorferry/worker.h"

namespace tensorferry::bench {

// The program's hidden subcommand for ServeAsRank. Its arguments are the master and the rank.
inline constexpr char kRankCommand[] = "bench-rank";

// The processes that a benchmark measures, and the driver's way to call them. The bench command
// owns it. The factories take the options of the driver's own worker, and ignore its name.
class AgentGroup {
 public:
  // Child processes under a master of their own, which are replaced if one is lost.
  static std::unique_ptr<AgentGroup> OfChildren(const WorkerOptions& options, int count);
  // Processes that call ServeAsRank. An error from `check` ends the wait for them.
  static absl::StatusOr<std::unique_ptr<AgentGroup>> OfRanks(
      const WorkerOptions& options, int count, const std::function<absl::Status()>& check);
  // The stand-alone workers that match the filters, in their order; without filters, all.
  static absl::StatusOr<std::unique_ptr<AgentGroup>> OfWorkers(
      const WorkerOptions& options, const std::vector<std::string>& filters);

  virtual ~AgentGroup() = default;

  const std::vector<Agent>& agents() const { return agents_; }

  // Starts or replaces child processes. Call it before each round of requests.
  virtual absl::Status EnsureRunning() { return absl::OkStatus(); }
  // Blocks until the reply. Calls to different agents may run on different threads at once.
  virtual absl::StatusOr<nlohmann::json> Call(int agent, const std::string& request,
                                              absl::Duration timeout,
                                              const std::stop_token& cancel) = 0;

 protected:
  std::vector<Agent> agents_;
};

// Runs this process as an agent until the driver is done.
absl::Status ServeAsRank(WorkerOptions options, int rank);

bool HasCredentials(const WorkerOptions& options);

// For a master or worker that serves only this process and its children, and so takes nothing from
// the variables that are meant for a cluster. The master has a random token, which keeps other
// users out on any kernel.
MasterOptions PrivateMasterOptions();
WorkerOptions PrivateWorkerOptions(std::string token);

}  // namespace tensorferry::bench
