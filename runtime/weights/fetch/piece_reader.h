#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "runtime/weights/fetch/sources.h"
#include "tensor/casting_destination.h"

namespace tensorferry {

// Reads a fetch's pieces from all its sources at once, and reassigns those of a source that fails.
// It lives on the stack of the fetch's thread.
class PieceReader {
 public:
  // `replica` and `progress` may be null.
  PieceReader(const MemberContext& member, Sources& sources, const std::vector<Target>& targets,
              OfferedVersion* replica, FetchProgress* progress);

  // It finds sources for the `unassigned` pieces. Call it once. Once this reader is destroyed, no
  // target is written any more.
  absl::Status Read(std::vector<Assignment> assignments, std::vector<Piece> unassigned,
                    const WaitLimit& wait_limit);
  uint64_t bytes_received() const { return bytes_received_; }

 private:
  struct Queue {
    v1::Source source;
    std::deque<Piece> pieces;
    int in_flight = 0;
    bool delivered = false;
  };

  struct Batch {
    // Where a piece arrives that its target's GPU casts.
    StridedBytes StagedOn(Gpu& gpu, uint64_t offset, uint64_t length) const;

    std::vector<Piece> pieces;
    std::shared_ptr<std::byte[]> staging;  // Even a cast on a GPU takes one, to bound their number.
    std::map<Gpu*, GpuBuffer> on_gpus;
    std::vector<std::shared_ptr<CastingDestination>> host_casts;
    uint64_t size = 0;
  };

  void Enqueue(std::vector<Assignment> assignments);
  absl::Status Reassign(const WaitLimit& wait_limit);
  absl::Status AskForMore();
  absl::Status ConfirmUnchanged(const WaitLimit& wait_limit);
  absl::Status AskForBatch(Queue& queue);
  bool TakeStaging(Batch& batch);
  // Returns once the pieces that are cast are in their targets.
  absl::Status Cast(const Batch& batch) const;
  void OnBatch(Queue& queue, const Batch& batch, const absl::Status& status);
  static uint64_t SizeOf(const Piece& piece);
  bool IsCast(const Piece& piece) const {
    return piece.dtype != targets_[piece.target].shard.spec.dtype;
  }

  const MemberContext& member_;
  Sources& sources_;
  const std::vector<Target>& targets_;
  OfferedVersion* const replica_;
  FetchProgress* const progress_;

  std::map<uint64_t, Queue> queues_;  // By offer.
  std::vector<Piece> unassigned_;
  std::vector<std::shared_ptr<std::byte[]>> spare_stagings_;
  int stagings_ = 0;
  uint64_t total_size_ = 0;
  uint64_t bytes_received_ = 0;
  absl::Status failure_;  // An error that no other source could cure.
  CallWaiter calls_;      // Last, since its end waits until the buffers are free.
};

}  // namespace tensorferry
