#pragma once

#include <vector>

#include "control/master/worker_registry.h"
#include "control/sessions/session_config.h"
#include "proto/journal.pb.h"

namespace tensorferry {

// Chooses a session's workers, their names in it and their devices. SessionAdmin makes one on the
// stack for each choice.
class MemberChooser {
 public:
  // `config` has been checked, and outlives this.
  MemberChooser(const WorkerRegistry& registry, const v1::SessionConfig& config)
      : registry_(registry), config_(config) {}

  // The workers that the session's cluster definition names, or else that its filters match.
  // NOT_FOUND lists those that have not registered. The others' names are written to `resolved`, so
  // that a replacement with the same name takes a worker's place.
  absl::StatusOr<std::vector<v1::StoredMember>> InitialMembers(v1::SessionConfig& resolved) const;
  // Lame ducks are passed over.
  std::vector<v1::StoredMember> Matching(const DeviceFilters& filters) const;
  // A worker that joins belongs even if the session's filters do not match it.
  v1::StoredMember Joining(const WorkerRegistry::Entry& entry) const;

 private:
  const std::string& NameOf(const v1::Worker& worker) const;

  const WorkerRegistry& registry_;
  const v1::SessionConfig& config_;
};

}  // namespace tensorferry
