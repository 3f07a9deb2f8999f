#include "runtime/weights/delta/snapshot_delta.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "devices/blocking_ops.h"
#include "devices/change_ops.h"
#include "tensor/change_coding.h"

namespace tensorferry {
namespace {

constexpr uint64_t kPartSize = 1 << 20;
// A part is dense if more than an eighth of its elements change, or if listing them takes more than
// a tenth of its size. A small one never is, so that a few such do not spoil a prefetch.
constexpr uint64_t kDenseElements = 8;
constexpr uint64_t kDenseBytes = 10;
constexpr uint64_t kNeverDenseSize = 1024;
// The background lets requests have its thread this often.
constexpr Nanos kTurn = std::chrono::milliseconds(2);

// Spares a version in which everything changes the cost of listing an eighth of it.
bool SamplesMostlyDiffer(Bytes before, Bytes after, size_t element) {
  constexpr size_t kCount = 64;
  const size_t elements = before.size() / element;
  size_t differing = 0;
  for (size_t i = 0; i < kCount; ++i) {
    // The offset grows, so that the samples do not all fall in one column.
    const size_t at = (i * elements / kCount + i * i) % elements * element;
    differing += std::memcmp(&before[at], &after[at], element) != 0 ? 1 : 0;
  }
  return differing > kCount / 2;
}

absl::StatusOr<Patch> FindPatch(const LocalShard& before, const LocalShard& after, const Box& box) {
  const size_t element = SizeOf(after.spec.dtype);
  FERRY_ASSIGN_OR_RETURN(const StridedBytes old_part, before.BytesOf(box));
  FERRY_ASSIGN_OR_RETURN(const StridedBytes new_part, after.BytesOf(box));
  const Bytes old_bytes = old_part.RunAt(0);
  const Bytes new_bytes = new_part.RunAt(0);
  const bool small = new_bytes.size() <= kNeverDenseSize;
  Patch dense{box, /*dense=*/true};
  if (!small && after.gpu == nullptr && SamplesMostlyDiffer(old_bytes, new_bytes, element))
    return dense;
  FERRY_ASSIGN_OR_RETURN(const std::optional<Changes> changes,
                         FindChangesOn(after.gpu, old_bytes, new_bytes, element,
                                       box.volume() / (small ? 1 : kDenseElements)));
  if (!changes) return dense;
  FERRY_ASSIGN_OR_RETURN(std::string encoded, EncodeChanges(*changes));
  if (encoded.size() > new_bytes.size() / kDenseBytes + 2 * kNeverDenseSize) return dense;
  return Patch{box, /*dense=*/false, static_cast<uint32_t>(changes->count()), std::move(encoded)};
}

uint64_t TotalSize(const std::vector<LocalShard>& shards) {
  uint64_t size = 0;
  for (size_t i = 0; i < shards.size(); ++i)
    size += shards[i].spec.tie == i ? shards[i].extent.size() : 0;
  return size;
}

}  // namespace

SnapshotDelta::SnapshotDelta(const std::shared_ptr<const SnapshotContents>& before,
                             const std::shared_ptr<const SnapshotContents>& after,
                             std::shared_ptr<ThreadPool> threads, std::stop_token stopping)
    : Delta(before->instance, before->delta, TotalSize(*after->shards)),
      before_(before),
      after_(after),
      threads_(std::move(threads)),
      stopping_(std::move(stopping)) {
  Trim(/*is_complete=*/false);
}

std::optional<SnapshotDelta::Snapshots> SnapshotDelta::LockSnapshots() const {
  Snapshots snapshots{before_.lock(), after_.lock()};
  if (snapshots.before == nullptr || snapshots.after == nullptr) return std::nullopt;
  return snapshots;
}

absl::Status SnapshotDelta::Prepare(const Snapshots& snapshots, const WaitLimit& wait_limit) {
  FERRY_RETURN_IF_ERROR(AwaitEarlierWork(snapshots.before->copies, wait_limit));
  FERRY_RETURN_IF_ERROR(AwaitEarlierWork(snapshots.after->copies, wait_limit));
  std::call_once(listed_, [&] { ListParts(snapshots); });
  return absl::OkStatus();
}

void SnapshotDelta::ListParts(const Snapshots& snapshots) {
  absl::flat_hash_map<std::string, const LocalShard*> earlier;
  for (const LocalShard& shard : *snapshots.before->shards)
    earlier.try_emplace(KeyOf(shard.spec), &shard);
  const std::vector<LocalShard>& all = *snapshots.after->shards;
  std::vector<const LocalShard*> shards;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].spec.tie == i) shards.push_back(&all[i]);
  }
  // Readers ask in this order.
  std::ranges::stable_sort(
      shards, {}, [](const auto* each) -> auto& { return each->spec.name; });
  for (const LocalShard* shard : shards) {
    std::string key = KeyOf(shard->spec);
    const auto before = earlier.find(key);
    if (before == earlier.end() || before->second->gpu != shard->gpu ||
        parts_of_shard_.contains(key)) {
      continue;
    }
    const size_t first = parts_.size();
    for (Box& box : Split(shard->spec.box, kPartSize / SizeOf(shard->spec.dtype))) {
      Part& part = parts_.emplace_back();
      part.before = before->second;
      part.after = shard;
      part.box = std::move(box);
    }
    parts_of_shard_[std::move(key)] = {first, parts_.size()};
  }
}

// After an error the part has no patch, and readers fetch it whole.
void SnapshotDelta::Compare(Part& part) {
  std::call_once(part.compared, [&] {
    absl::StatusOr<Patch> patch = FindPatch(*part.before, *part.after, part.box);
    if (patch.ok()) CountMemory(part.patch.emplace(*std::move(patch)));
  });
}

void SnapshotDelta::Start() {
  std::call_once(started_, [this] {
    if (std::optional<Snapshots> snapshots = LockSnapshots())
      ContinueLater(*std::move(snapshots), 0);
  });
}

void SnapshotDelta::ContinueLater(Snapshots snapshots, size_t next) {
  auto turn = [this, self = shared_from_this(), snapshots = std::move(snapshots), next]() mutable {
    const WaitLimit wait_limit{Now() + kTurn, stopping_};
    const absl::Status prepared = Prepare(snapshots, wait_limit);
    if (!prepared.ok() && !absl::IsDeadlineExceeded(prepared)) return;
    for (; prepared.ok() && next < parts_.size() && !wait_limit.exhausted(); ++next)
      Compare(parts_[next]);
    complete_ = prepared.ok() && next == parts_.size();
    Trim(complete_);
    if (!complete_ && !stopping_.stop_requested()) ContinueLater(std::move(snapshots), next);
  };
  threads_->Submit(std::move(turn)).IgnoreError();  // Requests then compare what they need.
}

absl::StatusOr<std::vector<const Patch*>> SnapshotDelta::PatchesOf(const ShardSpec& shard,
                                                                   const Box& box,
                                                                   const WaitLimit& wait_limit) {
  Start();
  std::vector<const Patch*> patches;
  // The background lets go of the snapshots only once it is complete, so they are tried first.
  const std::optional<Snapshots> snapshots = LockSnapshots();
  if (!snapshots && !complete_) return patches;
  if (snapshots) FERRY_RETURN_IF_ERROR(Prepare(*snapshots, wait_limit));
  const auto found = parts_of_shard_.find(KeyOf(shard));
  if (found == parts_of_shard_.end()) return patches;
  for (size_t i = found->second.first; i < found->second.second; ++i) {
    Part& part = parts_[i];
    if (!part.box.Overlaps(box)) continue;
    Compare(part);
    if (part.patch) patches.push_back(&*part.patch);
  }
  return patches;
}

}  // namespace tensorferry
