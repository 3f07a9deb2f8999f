// Reads the environment variables that torchrun, mpirun, Slurm or a Kubernetes indexed Job sets.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

#include "base/net/network.h"
#include "tensorferry/options.h"

namespace tensorferry {

// This process's rank in a launch, and where rank 0 runs. Immutable once read.
class Launch {
 public:
  using Environment = std::map<std::string, std::string>;

  // The master that rank 0 embeds.
  struct OwnMaster {
    std::string address;  // What the ranks dial.
    std::string listen;
  };

  // Returns nullopt if no launcher started this process.
  static absl::StatusOr<std::optional<Launch>> Read(Environment variables = OwnEnvironment());

  int rank() const { return rank_; }
  // Its index among the ranks of its host, unless the variables leave that open.
  std::optional<int> local_rank() const { return local_rank_; }
  std::optional<int> world_size() const { return world_size_; }

  // Rank 0's host, and its master's port. `own_host` is this host's full name, if it is known.
  absl::StatusOr<HostPort> FirstRank(const std::string& own_host = {}) const;
  absl::StatusOr<OwnMaster> PlaceMaster(const Credentials& credentials, bool insecure) const;

 private:
  static Environment OwnEnvironment();

  std::string Text(const std::string& name) const;
  absl::StatusOr<std::optional<int>> Number(const std::string& name) const;
  absl::Status ReadSlurmStep();
  std::optional<int> InferLocalRank(std::optional<int> local_size) const;
  // Whether the master must listen on all interfaces, although rank 0's host is named as loopback.
  bool MustOpenToOtherHosts(bool has_credentials) const;
  absl::StatusOr<std::string> FirstHost(const std::string& own_host) const;

  Environment variables_;
  std::string rank_variable_;
  int rank_ = 0;
  std::optional<int> local_rank_;
  std::optional<int> world_size_;
  bool on_one_host_ = false;
  bool on_several_hosts_ = false;  // Neither is set if the launcher does not say.
};

}  // namespace tensorferry
