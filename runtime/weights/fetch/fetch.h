#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/weights/delta/received_delta.h"
#include "runtime/weights/fetch/read_task.h"
#include "runtime/weights/fetch/served_memory.h"

namespace tensorferry {

// Puts one version into the caller's tensors, or into new ones, and may serve them meanwhile.
class Fetch : public ReadTask {
 public:
  Fetch(MemberContext member, ReadRequest request, FetchOptions options);

  // Null unless the fetch serves what it reads to other readers.
  const std::shared_ptr<OfferedVersion>& replica() const { return replica_; }
  // Valid once the fetch has succeeded. The caller adds the publication.
  Fetched TakeResult() { return std::move(result_); }

 private:
  absl::Status Read(Sources& sources, const WaitLimit& wait_limit) override;
  void OnEnd(const absl::Status& status) override;

  absl::StatusOr<std::vector<Target>> ChooseTargets(const Sources& sources, const Replicas& kept,
                                                    FetchProblems& problems);
  // Moves the replicas that must not be retired from `overlapping` to the result.
  static absl::StatusOr<Replicas> ReplicasToKeep(Sources& sources, Replicas& overlapping,
                                                 const WaitLimit& wait_limit);
  // Marks the targets that `replica` has filled, and fails if others would overwrite it.
  absl::Status MarkInPlace(std::vector<Target>& targets, OfferedVersion& replica) const;
  // Sets `base_` if the targets may hold a version from which a delta would help.
  void ChooseBase(Sources& sources, const std::vector<Target>& targets);
  absl::Status Serve(Sources& sources, const std::vector<Target>& targets,
                     const WaitLimit& wait_limit);
  absl::Status Fill(Sources& sources, const std::vector<Target>& targets,
                    std::vector<Assignment> assignments, const WaitLimit& wait_limit);
  void FinishServing(const Replicas& kept, const WaitLimit& wait_limit) const;

  const FetchOptions options_;
  const std::shared_ptr<OfferedVersion> replica_;
  std::shared_ptr<FetchedMemory> memory_;
  std::optional<FetchedMemory::Base> base_;
  std::shared_ptr<Delta> delta_;              // The replica's.
  std::shared_ptr<ReceivedDelta> passed_on_;  // The same, if this fetch fills it.
  Fetched result_;
};

}  // namespace tensorferry
