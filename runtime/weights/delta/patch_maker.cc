#include "runtime/weights/delta/patch_maker.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/status.h"
#include "base/text.h"
#include "devices/blocking_ops.h"
#include "devices/change_ops.h"
#include "tensor/cast.h"
#include "tensor/change_coding.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxCachedPieces = 1 << 16;
// What both ends together spend on a change, from finding it to writing it.
constexpr double kSecondsPerChange = 15e-9;
// The share of changed elements up to which a fetch takes a delta lies between these.
constexpr double kLeastShare = 0.04;
constexpr double kMostShare = 0.25;

using AskedPiece = PatchRequest::Piece;

// Turns a piece's changes into those that it has after a cast, and checksums its cast bytes. Both
// versions are cast on the host, a block at a time.
absl::Status CastChanges(const AskedPiece& piece, Changes& changes,
                         std::vector<uint64_t>& checksums) {
  const DType own = piece.shard->spec.dtype;
  const size_t size = SizeOf(piece.dtype);
  FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, piece.shard->BytesOf(piece.box));
  if (bytes.guard() != nullptr) FERRY_RETURN_IF_ERROR(bytes.guard()->Check());
  GpuBuffer stage;
  if (Gpu* gpu = piece.shard->gpu) {
    FERRY_ASSIGN_OR_RETURN(stage, gpu->AllocateStaging(bytes.size(), Gpu::Place::kPinnedHost));
    const auto copy = gpu->CopyOut({{bytes, {0, bytes.size()}}, Layout(stage.bytes)});
    FERRY_RETURN_IF_ERROR(AwaitGpu(*copy, {}).status());
  }
  const StridedBytes on_host = stage.owner != nullptr ? StridedBytes(stage.bytes) : bytes;

  const uint64_t in_block = kChecksumBlock / size;
  std::vector<std::byte> values(in_block * changes.element_size);
  std::vector<std::byte> after(kChecksumBlock);
  std::vector<std::byte> before(kChecksumBlock);
  std::vector<Changes> cast = {{size}};
  checksums.clear();
  for (uint64_t first = 0; first < piece.box.volume(); first += in_block) {
    const uint64_t count = std::min(in_block, piece.box.volume() - first);
    const MutableBytes own_values(values.data(), count * changes.element_size);
    const StridedBytes block(own_values);
    on_host.Pack(first * changes.element_size, own_values);
    PackAndCast({block, own}, 0, count, after.data(), piece.dtype, Stores::kCached);
    checksums.push_back(Crc64({after.data(), count * size}));
    const Changes within = ChangesInRange(changes, first, count);
    if (within.count() == 0) continue;
    ApplyChanges(within, block);
    PackAndCast({block, own}, 0, count, before.data(), piece.dtype, Stores::kCached);
    cast.push_back(
        FindChanges({before.data(), count * size}, {after.data(), count * size}, size, count)
            .value_or(Changes{size}));
    for (uint32_t& position : cast.back().positions) position += first;
  }
  changes = CombineChanges(std::move(cast));
  return absl::OkStatus();
}

// Makes one request's patches.
class PatchMaker {
 public:
  PatchMaker(const PatchRequest& request, const WaitLimit& wait_limit)
      : request_(request), wait_limit_(wait_limit) {}

  absl::Status Make(const AskedPiece& piece, v1::Patch& made);

 private:
  // Decides whether the piece has a delta, and if so fills `patches`.
  absl::StatusOr<v1::Patch::Kind> Gather(const AskedPiece& piece,
                                         std::vector<const Patch*>& patches) const;
  double MaxShare(const AskedPiece& piece) const;
  absl::StatusOr<Changes> ChangesIn(const AskedPiece& piece,
                                    const std::vector<const Patch*>& patches);
  absl::Status CheckAgainstPublishers(const AskedPiece& piece);
  absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const LocalShard& shard, const Box& box) const;

  const PatchRequest& request_;
  const WaitLimit& wait_limit_;
  std::set<const Patch*> checked_;
  std::map<const Patch*, Changes> decoded_;
};

double PatchMaker::MaxShare(const AskedPiece& piece) const {
  if (request_.link_speed <= 0) return static_cast<double>(request_.steps.size());
  const double seconds = static_cast<double>(SizeOf(piece.shard->spec.dtype)) / request_.link_speed;
  return std::clamp(seconds / kSecondsPerChange, kLeastShare, kMostShare);
}

absl::StatusOr<v1::Patch::Kind> PatchMaker::Gather(const AskedPiece& piece,
                                                   std::vector<const Patch*>& patches) const {
  const uint64_t volume = piece.box.volume();
  double changes = 0;
  for (const std::shared_ptr<Delta>& step : request_.steps) {
    FERRY_ASSIGN_OR_RETURN(const std::vector<const Patch*> found,
                           step->PatchesOf(piece.shard->spec, piece.box, wait_limit_));
    uint64_t known = 0;
    uint64_t listed = 0;
    for (const Patch* patch : found) {
      const uint64_t common = patch->box.CommonVolume(piece.box);
      known += common;
      if (patch->dense) continue;
      listed += common;
      changes +=
          static_cast<double>(patch->count * common) / static_cast<double>(patch->box.volume());
      patches.push_back(patch);
    }
    // The reader finds any smaller remainder by the checksums.
    if (2 * known < volume) return v1::Patch::UNKNOWN;
    if (2 * listed < volume) return v1::Patch::DENSE;
  }
  return changes > static_cast<double>(volume) * MaxShare(piece) ? v1::Patch::DENSE
                                                                 : v1::Patch::LISTED;
}

absl::StatusOr<std::vector<uint64_t>> PatchMaker::ChecksumsOf(const LocalShard& shard,
                                                              const Box& box) const {
  const std::string key = absl::StrCat(shard.spec.tie, box.ToString());
  std::vector<uint64_t> checksums;
  if (request_.cache != nullptr) checksums = request_.cache->Find(key);
  if (!checksums.empty()) return checksums;
  FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, shard.BytesOf(box));
  ChangeBatch batch;
  batch.Checksum(shard.gpu, bytes, {0, bytes.size()}, checksums);
  FERRY_RETURN_IF_ERROR(batch.Finish());
  if (request_.cache != nullptr) request_.cache->Add(key, checksums);
  return checksums;
}

// A replica's checksums stand for the publishers' only if its program has left the memory alone.
absl::Status PatchMaker::CheckAgainstPublishers(const AskedPiece& piece) {
  if (request_.received == nullptr) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const std::vector<const Patch*> patches,
                         request_.received->PatchesOf(piece.shard->spec, piece.box, wait_limit_));
  for (const Patch* patch : patches) {
    if (patch->dense || !checked_.insert(patch).second) continue;
    FERRY_ASSIGN_OR_RETURN(const std::vector<uint64_t> now, ChecksumsOf(*piece.shard, patch->box));
    if (now != patch->checksums) return ChangedSinceOffered(piece.shard->spec.name);
  }
  return absl::OkStatus();
}

absl::StatusOr<Changes> PatchMaker::ChangesIn(const AskedPiece& piece,
                                              const std::vector<const Patch*>& patches) {
  const size_t element = SizeOf(piece.shard->spec.dtype);
  auto earlier = std::exchange(decoded_, {});
  std::vector<Changes> moved = {{element}};
  for (const Patch* patch : patches) {
    Changes changes;
    if (const auto known = earlier.extract(patch)) {
      changes = std::move(known.mapped());
    } else {
      FERRY_ASSIGN_OR_RETURN(
          changes, DecodeChanges(patch->encoded, patch->count, element, patch->box.volume()));
    }
    moved.push_back(MoveChanges(changes, patch->box, piece.box));
    // The next piece is likely to begin in the same patch.
    if (patch == patches.back() || 4 * patch->box.CommonVolume(piece.box) < patch->box.volume())
      decoded_[patch] = std::move(changes);
  }
  return CombineChanges(std::move(moved));
}

absl::Status PatchMaker::Make(const AskedPiece& piece, v1::Patch& made) {
  const ShardSpec& spec = piece.shard->spec;
  std::vector<const Patch*> patches;
  FERRY_ASSIGN_OR_RETURN(const v1::Patch::Kind kind, Gather(piece, patches));
  made.set_kind(kind);
  if (kind != v1::Patch::LISTED) return absl::OkStatus();

  const bool casts = piece.dtype != spec.dtype;
  const bool passes_on = !casts && request_.steps.size() == 1 && patches[0]->box == piece.box;
  std::vector<uint64_t> checksums;
  if (passes_on) checksums = patches[0]->checksums;
  if (checksums.empty()) {
    if (!piece.filled) return made.set_kind(v1::Patch::UNKNOWN), absl::OkStatus();
    FERRY_RETURN_IF_ERROR(CheckAgainstPublishers(piece));
    if (!casts) {
      FERRY_ASSIGN_OR_RETURN(checksums, ChecksumsOf(*piece.shard, piece.box));
    }
  }
  if (passes_on) {
    made.set_count(patches[0]->count);
    made.set_changes(patches[0]->encoded);
  } else {
    FERRY_ASSIGN_OR_RETURN(Changes changes, ChangesIn(piece, patches));
    if (casts) FERRY_RETURN_IF_ERROR(CastChanges(piece, changes, checksums));
    made.set_count(changes.count());
    FERRY_ASSIGN_OR_RETURN(*made.mutable_changes(), EncodeChanges(changes));
  }
  made.mutable_checksums()->Add(checksums.begin(), checksums.end());
  // This also keeps an answer within the size of a call.
  if (made.changes().size() > piece.box.volume() * SizeOf(spec.published_dtype) / 2 + 2048) {
    made.Clear();
    made.set_kind(v1::Patch::DENSE);
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<uint64_t> BlockChecksumCache::Find(const std::string& key) const {
  const MutexLock lock(mutex_);
  const auto found = known_.find(key);
  return found == known_.end() ? std::vector<uint64_t>() : found->second;
}

void BlockChecksumCache::Add(const std::string& key, std::vector<uint64_t> checksums) {
  const MutexLock lock(mutex_);
  if (known_.size() == kMaxCachedPieces) known_.clear();
  known_[key] = std::move(checksums);
}

void BlockChecksumCache::Clear() {
  const MutexLock lock(mutex_);
  known_ = {};
}

absl::StatusOr<std::string> MakePatches(const PatchRequest& request, const WaitLimit& wait_limit) {
  FERRY_RETURN_IF_ERROR(AwaitEarlierWork(request.earlier_work, wait_limit));
  PatchMaker maker(request, wait_limit);
  v1::Patches answer;
  for (const AskedPiece& piece : request.pieces) {
    if (wait_limit.cancel.stop_requested()) return absl::CancelledError("the call is over");
    FERRY_RETURN_IF_ERROR(maker.Make(piece, *answer.add_of_pieces()));
  }
  return answer.SerializeAsString();
}

}  // namespace tensorferry
