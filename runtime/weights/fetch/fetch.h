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

// Fetches one version on a thread of its own, because calling the master, planning and casting must
// not hold up the engine. That thread and the caller's future share it.
class Fetch : public Completion {
 public:
  Fetch(MemberContext member, FetchRequest request);

  // The body of the fetch's thread.
  void Run();
  // In place of Run; see ConcludeRefused.
  void Refuse(const absl::Status& status) { ConcludeRefused(InContext(status)); }
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;

  // Null unless the fetch serves what it reads to other readers.
  const std::shared_ptr<OfferedVersion>& replica() const { return replica_; }
  // Valid once the fetch has succeeded. The caller adds the publication.
  Fetched TakeResult() { return std::move(result_); }

 private:
  using Versions = std::vector<std::shared_ptr<OfferedVersion>>;

  absl::Status Transfer(const WaitLimit& wait_limit);
  absl::StatusOr<std::vector<Target>> ChooseTargets(Sources& sources, const Versions& kept,
                                                    std::vector<Assignment>& assignments);
  // The replicas that the fetch would overwrite. Fails if it would overwrite published tensors.
  absl::StatusOr<Versions> OverlappingReplicas(uint64_t instance) const;
  // Moves the replicas that must not be retired from `overlapping` to the result.
  static absl::StatusOr<Versions> ReplicasToKeep(Sources& sources, Versions& overlapping,
                                                 const WaitLimit& wait_limit);
  // Marks the targets that `replica` has filled, and fails if others would overwrite it.
  absl::Status MarkInPlace(std::vector<Target>& targets, OfferedVersion& replica) const;
  absl::Status Serve(Sources& sources, const std::vector<Target>& targets,
                     const WaitLimit& wait_limit);
  void FinishServing(const Versions& kept, const WaitLimit& wait_limit) const;
  void Report(const Sources& sources) const;
  absl::Status InContext(const absl::Status& status) const;

  MemberContext member_;
  FetchRequest request_;
  const std::shared_ptr<OfferedVersion> replica_;
  Fetched result_;
  std::stop_source interrupted_;
  absl::Status interruption_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
