// What torchrun, mpirun, Slurm or a Kubernetes indexed Job says about this process.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

#include "base/net/network.h"
#include "tensorferry/options.h"

namespace tensorferry {

class Launch {
 public:
  using Environment = std::map<std::string, std::string>;

  // The master that rank 0 embeds.
  struct OwnMaster {
    std::string address;  // What the ranks dial.
    std::string listen;
  };

  // Nothing if no launcher started it.
  static absl::StatusOr<std::optional<Launch>> Read(Environment variables = OwnEnvironment());

  int rank() const { return rank_; }
  int local_rank() const { return local_rank_; }
  std::optional<int> world_size() const { return world_size_; }

  // The host of rank 0, and our port there. `own_host` is this one's full name, if it is known.
  absl::StatusOr<HostPort> FirstRank(const std::string& own_host = {}) const;
  absl::StatusOr<OwnMaster> PlaceMaster(const Credentials& credentials, bool insecure) const;

 private:
  static Environment OwnEnvironment();

  std::string Text(const std::string& name) const;
  absl::StatusOr<std::optional<int>> Number(const std::string& name) const;
  absl::Status ReadSlurmStep();
  // For a launch whose first host has a loopback name.
  bool MustOpenToOtherHosts(bool has_credentials) const;
  absl::StatusOr<std::string> FirstHost(const std::string& own_host) const;

  Environment variables_;
  std::string rank_variable_;
  int rank_ = 0;
  int local_rank_ = 0;
  std::optional<int> world_size_;
  bool on_one_host_ = false;
  bool on_several_hosts_ = false;  // Neither is set if the launcher does not say.
};

}  // namespace tensorferry
