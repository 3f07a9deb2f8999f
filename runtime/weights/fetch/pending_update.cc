#include "runtime/weights/fetch/pending_update.h"

#include <set>

#include "base/text.h"
#include "devices/blocking_ops.h"
#include "devices/change_ops.h"
#include "runtime/weights/fetch/served_memory.h"
#include "tensor/change_coding.h"

namespace tensorferry {
namespace {

// Calls use(i, batch) for each number below `count`, with the help of any `threads`.
absl::Status ForEachInBatches(size_t count, ThreadPool* threads,
                              absl::FunctionRef<absl::Status(size_t, ChangeBatch&)> use) {
  std::atomic<size_t> next = 0;
  Mutex mutex;
  absl::Status outcome;
  const auto work = [&] {
    ChangeBatch batch;
    absl::Status status;
    for (size_t i = next++; i < count && status.ok(); i = next++) status = use(i, batch);
    status.Update(batch.Finish());
    const MutexLock lock(mutex);
    outcome.Update(status);
  };
  if (threads != nullptr && count > 1) {
    threads->RunWithHelpers(count - 1, work);
  } else {
    work();
  }
  return outcome;
}

}  // namespace

absl::StatusOr<std::vector<std::vector<uint64_t>>> PendingUpdate::ChecksumsOf(
    std::span<const Part> some, ThreadPool* threads) const {
  std::vector<std::vector<uint64_t>> checksums(some.size());
  const auto checksum = [&](size_t i, ChangeBatch& batch) -> absl::Status {
    const LocalShard& shard = targets[some[i].target].shard;
    FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, shard.BytesOf(some[i].patch.box));
    batch.Checksum(shard.gpu, bytes, {0, bytes.size()}, checksums[i]);
    return absl::OkStatus();
  };
  FERRY_RETURN_IF_ERROR(ForEachInBatches(some.size(), threads, checksum));
  return checksums;
}

// A GPU gains nothing from more threads, and they would take more of its memory.
ThreadPool* PendingUpdate::HelpersOf(const MemberContext& member) const {
  return std::ranges::any_of(out, &LocalShard::gpu) ? nullptr : member.delta_threads.get();
}

absl::Status PendingUpdate::Check(const MemberContext& member) const {
  FERRY_ASSIGN_OR_RETURN(const Replicas replicas, ReplicasIn(member, out));
  if (!replicas.empty()) {
    return absl::FailedPreconditionError(
        "this worker has begun to serve that memory since the prefetch; retire it first");
  }
  for (size_t i = 0; i < out.size(); ++i)
    FERRY_RETURN_IF_ERROR(gpu_memory[i].Check(out[i].spec.name));
  FERRY_ASSIGN_OR_RETURN(const auto checksums, ChecksumsOf(parts, HelpersOf(member)));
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

absl::Status PendingUpdate::Write(const MemberContext& member) const {
  const auto apply = [this](size_t i, ChangeBatch& batch) -> absl::Status {
    const auto& [target, patch] = parts[i];
    const LocalShard& shard = targets[target].shard;
    FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, shard.BytesOf(patch.box));
    FERRY_ASSIGN_OR_RETURN(
        const Changes changes,
        DecodeChanges(patch.encoded, patch.count, SizeOf(shard.spec.dtype), patch.box.volume()));
    batch.Apply(shard.gpu, changes, bytes);
    return absl::OkStatus();
  };
  const auto copy = [this](size_t i, ChangeBatch& /*batch*/) {
    const auto& [target, box, bytes] = staged[i];
    const LocalShard& shard = targets[target].shard;
    return CopyTensor(bytes, nullptr, PartOf(shard.view, shard.spec.box, box), shard.gpu);
  };
  FERRY_RETURN_IF_ERROR(ForEachInBatches(parts.size(), HelpersOf(member), apply));
  FERRY_RETURN_IF_ERROR(ForEachInBatches(staged.size(), HelpersOf(member), copy));
  fetched_memory->Remember(targets, {instance, result.run});
  return absl::OkStatus();
}

void PendingUpdate::Release() {
  parts = std::vector<Part>();
  staged = std::vector<Staged>();
  staging.reset();
}

}  // namespace tensorferry
