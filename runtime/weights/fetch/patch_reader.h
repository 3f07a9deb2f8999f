#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "runtime/weights/delta/delta.h"
#include "runtime/weights/fetch/sources.h"
#include "tensor/changes.h"

namespace tensorferry {

// A patch that has been decoded, and fits its box.
struct ReceivedPatch {
  uint32_t target;
  Patch patch;
  Changes changes;
};

// Asks a fetch's sources for the changes to its pieces, all at once. A piece goes on to the next
// source if one fails or cannot tell. It lives on the stack of the fetch's thread.
class PatchReader {
 public:
  struct Options {
    uint64_t base;      // The instance that the targets hold.
    double link_speed;  // As in v1::ReadChanges. Above 0, fast links and tiny pieces get no patch.
    // Each part of a piece is given to one of these two.
    std::function<absl::Status(std::vector<ReceivedPatch>)> on_patches;
    std::function<void(const Piece&, bool dense)> on_whole;
  };

  PatchReader(const MemberContext& member, Sources& sources, const std::vector<Target>& targets,
              Options options)
      : member_(member), sources_(sources), targets_(targets), options_(std::move(options)) {}

  absl::Status Read(const std::vector<Piece>& pieces, const WaitLimit& wait_limit);
  uint64_t bytes_received() const { return bytes_received_; }

 private:
  struct Queue {
    v1::Source source;
    std::deque<Piece> pieces;
    int in_flight = 0;
  };

  std::vector<Assignment> ChooseSources(std::vector<Piece> pieces, std::vector<Piece>& uncovered);
  void Assign();
  void AskForBatch(Queue& queue);
  void OnAnswer(Queue& queue, const std::vector<Piece>& pieces, const PeerCall& call);
  // The listed ones among the answer's patches.
  absl::StatusOr<std::vector<ReceivedPatch>> Decode(const std::vector<Piece>& pieces,
                                                    v1::Patches& answer) const;

  const MemberContext& member_;
  Sources& sources_;
  const std::vector<Target>& targets_;
  const Options options_;

  std::map<uint64_t, Queue> queues_;  // By offer.
  std::vector<Piece> unassigned_;
  std::set<uint64_t> unknowing_;  // Offers that could not tell.
  uint64_t bytes_received_ = 0;
  absl::Status failure_;
  CallWaiter calls_{member_};
};

}  // namespace tensorferry
