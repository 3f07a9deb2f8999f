#include "runtime/weights/fetch/pending_update.h"

#include <set>

#include "base/text.h"
#include "devices/blocking_ops.h"
#include "devices/change_ops.h"
#include "runtime/weights/fetch/served_memory.h"
#include "tensor/change_coding.h"

namespace tensorferry {

absl::StatusOr<std::vector<std::vector<uint64_t>>> PendingUpdate::ChecksumsOf(
    std::span<const Part> some) const {
  std::vector<std::vector<uint64_t>> checksums(some.size());
  ChangeBatch batch;
  for (size_t i = 0; i < some.size(); ++i) {
    const LocalShard& shard = targets[some[i].target].shard;
    FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, shard.BytesOf(some[i].patch.box));
    batch.Checksum(shard.gpu, bytes, {0, bytes.size()}, checksums[i]);
  }
  FERRY_RETURN_IF_ERROR(batch.Finish());
  return checksums;
}

absl::Status PendingUpdate::Check(const MemberContext& member) const {
  FERRY_ASSIGN_OR_RETURN(const Replicas replicas, ReplicasIn(member, out, instance));
  if (!replicas.empty()) {
    return absl::FailedPreconditionError(
        "this worker has begun to serve that memory since the prefetch; retire it first");
  }
  for (size_t i = 0; i < out.size(); ++i)
    FERRY_RETURN_IF_ERROR(gpu_memory[i].Check(out[i].spec.name));
  FERRY_ASSIGN_OR_RETURN(const auto checksums, ChecksumsOf(parts));
  std::set<std::string> changed;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (checksums[i] != parts[i].patch.checksums)
      changed.insert(Quoted(targets[parts[i].target].shard.spec.name));
  }
  if (changed.empty()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, ListNames({changed.begin(), changed.end()}),
               changed.size() == 1 ? " has" : " have",
               " changed since the prefetch, so nothing was written; prefetch again");
}

absl::Status PendingUpdate::Write() const {
  ChangeBatch batch;
  for (const auto& [target, patch] : parts) {
    const LocalShard& shard = targets[target].shard;
    FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, shard.BytesOf(patch.box));
    FERRY_ASSIGN_OR_RETURN(
        const Changes changes,
        DecodeChanges(patch.encoded, patch.count, SizeOf(shard.spec.dtype), patch.box.volume()));
    batch.Apply(shard.gpu, changes, bytes);
  }
  FERRY_RETURN_IF_ERROR(batch.Finish());
  for (const auto& [target, box, bytes] : staged) {
    const LocalShard& shard = targets[target].shard;
    FERRY_RETURN_IF_ERROR(
        CopyTensor(bytes, nullptr, PartOf(shard.view, shard.spec.box, box), shard.gpu));
  }
  fetched_memory->Remember(targets, {instance, result.run});
  return absl::OkStatus();
}

void PendingUpdate::Release() {
  parts = std::vector<Part>();
  staged = std::vector<Staged>();
  staging.reset();
}

}  // namespace tensorferry
