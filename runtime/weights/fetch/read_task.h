#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "runtime/weights/fetch/sources.h"
#include "runtime/weights/fetch/targets.h"

namespace tensorferry {

// What a caller asks of one version.
struct ReadRequest {
  std::string session;
  std::string name;
  std::optional<int64_t> version;
  std::optional<std::vector<LocalShard>> out = {};  // Unset: allocate on `device`.
  std::optional<Locator> locator = {};              // Of `out`.
  Device device = {};
  size_t allocation_limit = 0;
  GpuEvents earlier_work = {};
  Instant deadline = kNever;
  StructureCheck check = {};
};

// Reads one version on a thread of its own, because calling the master, planning and casting must
// not hold up the engine. That thread and the caller share it.
class ReadTask : public Completion {
 public:
  // `verb` is such as "fetch", for errors.
  ReadTask(const char* verb, MemberContext member, ReadRequest request);

  // Not while it runs.
  ReadRequest& request() { return request_; }
  // The body of its thread.
  void Run();
  // In place of Run; see ConcludeRefused.
  void Refuse(const absl::Status& status) { ConcludeRefused(InContext(status)); }
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;

 protected:
  // The work once `sources` has found the version.
  virtual absl::Status Read(Sources& sources, const WaitLimit& wait_limit) = 0;
  // On its thread, just before it is done.
  virtual void OnEnd(const absl::Status& /*status*/) {}

  // Chooses sources for the targets, and compares what is published twice. It fails with all the
  // `problems` and its own, if there are any.
  absl::StatusOr<std::vector<Assignment>> Plan(Sources& sources, const std::vector<Target>& targets,
                                               FetchProblems& problems,
                                               const WaitLimit& wait_limit) const;
  // Lets go of the sources, and counts this worker among the version's readers. `replica_id` is of
  // the offer that it has filled, if any.
  void Report(Sources& sources, uint64_t replica_id = 0) const;
  absl::StatusOr<std::shared_ptr<FetchedMemory>> FindFetchedMemory() const;

  MemberContext member_;
  ReadRequest request_;

 private:
  absl::Status FindAndRead(const WaitLimit& wait_limit);
  absl::Status InContext(const absl::Status& status) const;

  const char* const verb_;
  std::stop_source interrupted_;
  absl::Status interruption_ GUARDED_BY_ENGINE;
};

// Such as `fetch "policy" version 3 in session "train"`.
std::string DescribeRead(const char* verb, const ReadRequest& request);

// The version, with every tensor that the sources know of.
VersionInfo DescribeVersion(const Sources& sources);

}  // namespace tensorferry
