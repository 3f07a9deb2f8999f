// The processes that a benchmark measures, and how its conductor reaches them.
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

struct Agent {
  std::string name;
  Survey survey = {};
  absl::Status lost = {};  // Why it takes no further part.
};

class Fleet {
 public:
  // Each takes the options of the conductor's own worker, but for its name.

  // Child processes under a master of their own, which are replaced if one is lost.
  static std::unique_ptr<Fleet> OfChildren(const WorkerOptions& options, int count);
  // Processes that call ServeAsRank. `check` may say that it is no use waiting for them.
  static absl::StatusOr<std::unique_ptr<Fleet>> OfRanks(const WorkerOptions& options, int count,
                                                        const std::function<absl::Status()>& check);
  // The stand-alone workers that match the filters, in their order; without filters, all.
  static absl::StatusOr<std::unique_ptr<Fleet>> OfWorkers(const WorkerOptions& options,
                                                          const std::vector<std::string>& filters);

  virtual ~Fleet() = default;

  const std::vector<Agent>& agents() const { return agents_; }

  // Call it before each round of requests.
  virtual absl::Status Muster() { return absl::OkStatus(); }
  // Any thread may call it, but only one for each agent.
  virtual absl::StatusOr<nlohmann::json> Ask(int agent, const std::string& request,
                                             absl::Duration timeout,
                                             const std::stop_token& cancel) = 0;

 protected:
  std::vector<Agent> agents_;
};

// Is an agent until the conductor is done.
absl::Status ServeAsRank(WorkerOptions options, int rank);

// For a master or worker that serves only this process and its children, and so takes nothing from
// the variables that are meant for a cluster. The master has a random token, which keeps other
// users out on any kernel.
MasterOptions PrivateMasterOptions();
WorkerOptions PrivateWorkerOptions(std::string token);

}  // namespace tensorferry::bench
