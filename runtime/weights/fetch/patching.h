#pragma once

#include <memory>
#include <vector>

#include "runtime/weights/delta/received_delta.h"
#include "runtime/weights/fetch/repair.h"

namespace tensorferry {

// Turns a fetch's targets from one version into another, in place: it applies each patch as it
// comes, and checks the result. It lives on the stack of the fetch's thread.
class Patching {
 public:
  // Each of the pointers may be null. `passed_on` gets the patches, for the replica's readers.
  Patching(const MemberContext& member, const std::vector<Target>& targets, OfferedVersion* replica,
           ReceivedDelta* passed_on, FetchProgress* progress);

  // Returns the bytes that the patches took.
  absl::StatusOr<uint64_t> Run(Sources& sources, const FetchedMemory::Base& base, double link_speed,
                               const WaitLimit& wait_limit);

  // What is left to do then: to read these pieces whole, and to verify the repairs among them.
  std::vector<Piece> TakeWhole() { return std::move(whole_); }
  std::vector<Repair> TakeRepairs() { return std::move(repairs_); }

 private:
  absl::Status OnPatches(std::vector<ReceivedPatch> patches);
  void OnWhole(const Piece& piece, bool dense);
  void PassOn(uint32_t target, Patch patch);
  // Tells the replica of the two lists, and empties them.
  void NoteProgress();

  const MemberContext& member_;
  const std::vector<Target>& targets_;
  OfferedVersion* const replica_;
  ReceivedDelta* const passed_on_;
  FetchProgress* const progress_;
  std::vector<Piece> whole_;
  std::vector<Repair> repairs_;
  std::vector<Piece> known_;
  std::vector<Piece> filled_;
};

}  // namespace tensorferry
