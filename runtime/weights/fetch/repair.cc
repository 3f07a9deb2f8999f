#include "runtime/weights/fetch/repair.h"

#include "base/text.h"
#include "devices/change_ops.h"

namespace tensorferry {
namespace {

absl::Status DropVerified(std::vector<Repair>& repairs) {
  std::vector<std::vector<uint64_t>> checksums(repairs.size());
  ChangeBatch batch;
  for (size_t i = 0; i < repairs.size(); ++i)
    batch.Checksum(repairs[i].gpu, repairs[i].bytes, repairs[i].range, checksums[i]);
  FERRY_RETURN_IF_ERROR(batch.Finish());
  std::vector<Repair> wrong;
  for (size_t i = 0; i < repairs.size(); ++i) {
    if (checksums[i] != repairs[i].checksums) wrong.push_back(std::move(repairs[i]));
  }
  repairs = std::move(wrong);
  return absl::OkStatus();
}

}  // namespace

std::vector<Piece> BlockRun::Pieces(const std::vector<Target>& targets) const {
  const size_t element = SizeOf(targets[target].shard.spec.dtype);
  std::vector<Piece> pieces;
  for (Box& part : BoxesOfRange(box, range.offset / element, range.length / element))
    pieces.push_back({target, std::move(part)});
  return pieces;
}

std::vector<BlockRun> CompareBlocks(const ReceivedPatch& received,
                                    const std::vector<uint64_t>& checksums) {
  const Patch& patch = received.patch;
  const uint64_t size = patch.box.volume() * received.changes.element_size;
  std::vector<BlockRun> runs;
  for (size_t block = 0; block < checksums.size(); ++block) {
    const bool differs = checksums[block] != patch.checksums[block];
    const uint64_t start = block * kChecksumBlock;
    if (runs.empty() || runs.back().differs != differs)
      runs.push_back({received.target, patch.box, {start, 0}, {}, differs});
    runs.back().range.length += std::min(kChecksumBlock, size - start);
    runs.back().checksums.push_back(patch.checksums[block]);
  }
  return runs;
}

absl::StatusOr<uint64_t> VerifyRepairs(const MemberContext& member, Sources& sources,
                                       const std::vector<Target>& targets,
                                       std::vector<Repair> repairs, const WaitLimit& wait_limit) {
  FERRY_RETURN_IF_ERROR(DropVerified(repairs));
  if (repairs.empty()) return 0;
  std::vector<Piece> pieces;
  for (const Repair& repair : repairs)
    pieces.insert(pieces.end(), repair.pieces.begin(), repair.pieces.end());
  sources.ExcludeReplicas();
  PieceReader reader(member, sources, targets, /*replica=*/nullptr, /*progress=*/nullptr);
  const absl::Status read = reader.Read({}, std::move(pieces), wait_limit);
  if (read.ok()) FERRY_RETURN_IF_ERROR(DropVerified(repairs));
  if (repairs.empty()) return reader.bytes_received();
  const std::string fault =
      absl::StrCat(Quoted(targets[repairs[0].pieces[0].target].shard.spec.name),
                   " does not have its source's checksums");
  if (!read.ok()) return WithContext(fault, read);
  return absl::DataLossError(fault + "; something writes to it, here or there");
}

}  // namespace tensorferry
