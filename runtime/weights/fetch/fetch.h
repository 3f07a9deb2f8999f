#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "runtime/weights/fetch/sources.h"

namespace tensorferry {

struct FetchRequest {
  std::string session;
  std::string name;
  FetchOptions options;
  std::optional<std::vector<LocalShard>> out = {};  // Unset: allocate on `device`.
  std::optional<Locator> locator = {};              // Of `out`.
  Device device = {};
  size_t allocation_limit = 0;
  GpuEvents earlier_work = {};
  Instant deadline = kNever;
};

// Fetches one version, on a thread of its own: it calls the master, plans and casts, none of which
// may hold up the engine.
class Fetch : public Completion {
 public:
  Fetch(MemberContext member, FetchRequest request);

  // On its thread. It leaves users' callbacks to others, who may be waiting for it.
  void Run();
  // In place of Run. Needs no lock if nobody else has the fetch.
  void Refuse(const absl::Status& status) { Conclude(AsRefusedCall(InContext(status))); }
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override;

  // Null unless it serves.
  const std::shared_ptr<OfferedVersion>& replica() const { return replica_; }
  // Once it is OK. It has no publication.
  Fetched TakeResult() { return std::move(result_); }

 private:
  using Versions = std::vector<std::shared_ptr<OfferedVersion>>;

  absl::Status Transfer(const WaitLimit& wait_limit);
  absl::StatusOr<std::vector<Target>> ChooseTargets(Sources& sources, const Versions& kept,
                                                    std::vector<Assignment>& assignments);
  // Fails if it would overwrite a publisher's tensors.
  absl::StatusOr<Versions> OverlappingReplicas(uint64_t instance) const;
  // Moves those that must not be retired from `overlapping` to the result.
  static absl::StatusOr<Versions> ReplicasToKeep(Sources& sources, Versions& overlapping,
                                                 const WaitLimit& wait_limit);
  // Marks the targets that `replica` has filled, and fails if others would overwrite it.
  absl::Status MarkInPlace(std::vector<Target>& targets, OfferedVersion& replica) const;
  absl::Status Serve(Sources& sources, const std::vector<Target>& targets,
                     const WaitLimit& wait_limit);
  void FinishServing(const Versions& kept, const WaitLimit& wait_limit) const;
  void Report(const Sources& sources) const;
  absl::Status InContext(const absl::Status& status) const;

  const MemberContext member_;
  FetchRequest request_;
  const std::shared_ptr<OfferedVersion> replica_;
  Fetched result_;
  std::stop_source interrupted_;
  absl::Status interruption_;  // Under the lock.
};

}  // namespace tensorferry
