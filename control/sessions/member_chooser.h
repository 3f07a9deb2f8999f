// Which workers a session takes, under which names, and with which devices.
#pragma once

#include <vector>

#include "control/master/worker_registry.h"
#include "control/sessions/session_config.h"
#include "proto/journal.pb.h"

namespace tensorferry {

class MemberChooser {
 public:
  // `config` has been checked, and outlives this.
  MemberChooser(const WorkerRegistry& registry, const v1::SessionConfig& config)
      : registry_(registry), config_(config) {}

  // What the session's own cluster definition, and else `filters`, chooses. NOT_FOUND names the
  // defined workers that have not registered. Each that has is noted in `resolved` by its name, so
  // that its replacement takes its place.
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
