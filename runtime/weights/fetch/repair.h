// The blocks that still differ from the source's checksums after a patch, and are fetched whole.
#pragma once

#include <vector>

#include "runtime/weights/fetch/patch_reader.h"
#include "runtime/weights/fetch/piece_reader.h"

namespace tensorferry {

// Adjacent blocks of one box of a target.
struct BlockRun {
  // The few pieces that hold them, in row-major order.
  std::vector<Piece> Pieces(const std::vector<Target>& targets) const;

  uint32_t target;
  Box box;
  ByteRange range;                  // In the box.
  std::vector<uint64_t> checksums;  // The source's.
  bool differs;
};

// Cuts a patch's box into runs of blocks that all have the source's checksum, or all lack it.
std::vector<BlockRun> CompareBlocks(const ReceivedPatch& received,
                                    const std::vector<uint64_t>& checksums);

// A run that has been fetched whole.
struct Repair {
  std::vector<Piece> pieces;
  Gpu* gpu;
  StridedBytes bytes;  // With `range`, where the pieces have gone.
  ByteRange range;
  std::vector<uint64_t> checksums;
};

// Fails unless each has its checksums. One that lacks them is first read again from the publishers,
// since a reader that serves may have changed its memory. Returns how many bytes that took.
absl::StatusOr<uint64_t> VerifyRepairs(const MemberContext& member, Sources& sources,
                                       const std::vector<Target>& targets,
                                       std::vector<Repair> repairs, const WaitLimit& wait_limit);

}  // namespace tensorferry
