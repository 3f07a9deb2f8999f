#include "runtime/weights/fetch/prefetching.h"

#include "devices/blocking_ops.h"
#include "devices/change_ops.h"
#include "devices/host/mapped_memory.h"
#include "runtime/weights/fetch/served_memory.h"

namespace tensorferry {
namespace {

absl::Status CannotStage(uint64_t size, const std::string& cause) {
  return Error(absl::StatusCode::kResourceExhausted, FormatByteSize(size),
               " of it have no delta, and cannot be staged (", cause,
               "); pause what uses the tensors, and fetch instead");
}

uint64_t AlignStaged(uint64_t size) { return (size + 63) / 64 * 64; }

}  // namespace

absl::Status Prefetching::Read(Sources& sources, const WaitLimit& wait_limit) {
  PendingUpdate& update = *update_;
  const v1::Edition& instance = sources.instance();
  update.result.version = instance.version();
  update.result.meta = instance.meta();
  update.result.structures = sources.structures().list();
  update.result.run = instance.stamp().run();
  update.instance = instance.id();
  if (request_.out) update.out = *std::move(request_.out);
  for (const LocalShard& shard : update.out)
    update.gpu_memory.emplace_back(shard.gpu, shard.extent);
  FERRY_ASSIGN_OR_RETURN(update.fetched_memory, FindFetchedMemory());
  FERRY_RETURN_IF_ERROR(ReplicasIn(member_, update.out).status());
  if (!member_.AllowsStaging() && std::ranges::any_of(update.out, &LocalShard::gpu)) {
    return absl::FailedPreconditionError(
        "an update waits in host memory, which allow_staging=False forbids for GPU tensors");
  }

  FetchProblems problems;
  update.targets = FitTargets(update.out, sources.catalog(), options_.cast, problems);
  FERRY_ASSIGN_OR_RETURN(const auto assignments,
                         Plan(sources, update.targets, problems, wait_limit));
  sources.WantChanges(Sources::kOnAnyLink);
  FERRY_RETURN_IF_ERROR(sources.HoldPublishers(assignments, wait_limit));
  FERRY_RETURN_IF_ERROR(AwaitEarlierWork(request_.earlier_work, wait_limit));
  FERRY_RETURN_IF_ERROR(ReadPatches(sources, wait_limit));
  FERRY_RETURN_IF_ERROR(Stage(sources, wait_limit));
  sources.Detach();

  // Now rather than in Apply, which must wait for no peer.
  FERRY_ASSIGN_OR_RETURN(const Replicas replicas, ReplicasIn(member_, update.out));
  RetireReplicas(member_, replicas, wait_limit);
  Report(sources);
  return absl::OkStatus();
}

void Prefetching::OnEnd(const absl::Status& status) {
  if (!status.ok()) update_->Release();
}

absl::Status Prefetching::ReadPatches(Sources& sources, const WaitLimit& wait_limit) {
  const std::vector<Target>& targets = update_->targets;
  const auto base = update_->fetched_memory->FindBase(targets, update_->result.run);
  std::vector<Piece> held;
  for (Piece& piece : PiecesOf(targets))
    (base && base->held_by[piece.target] ? held : whole_).push_back(std::move(piece));
  if (base) FERRY_RETURN_IF_ERROR(AskForPatches(sources, base->version.instance, held, wait_limit));
  // The rest get checksums alone, by which their staged bytes are checked.
  return AskForPatches(sources, update_->instance, std::exchange(whole_, {}), wait_limit);
}

absl::Status Prefetching::AskForPatches(Sources& sources, uint64_t base,
                                        const std::vector<Piece>& pieces,
                                        const WaitLimit& wait_limit) {
  PatchReader reader(member_, sources, update_->targets,
                     {base, /*link_speed=*/0, std::bind_front(&Prefetching::OnPatches, this),
                      [this](const Piece& piece, bool /*dense*/) { whole_.push_back(piece); }});
  FERRY_RETURN_IF_ERROR(reader.Read(pieces, wait_limit));
  update_->result.bytes_received += reader.bytes_received();
  return absl::OkStatus();
}

absl::Status Prefetching::OnPatches(std::vector<ReceivedPatch> patches) {
  std::vector<PendingUpdate::Part> parts;
  parts.reserve(patches.size());
  for (ReceivedPatch& each : patches) {
    parts.push_back(
        {each.target, {each.patch.box, false, each.patch.count, std::move(each.patch.encoded)}});
  }
  FERRY_ASSIGN_OR_RETURN(auto checksums, update_->ChecksumsOf(parts));
  for (size_t i = 0; i < patches.size(); ++i) {
    const Changes& changes = patches[i].changes;
    parts[i].patch.checksums = checksums[i];
    ApplyToChecksums(changes, parts[i].patch.box.volume() * changes.element_size, checksums[i]);
    for (BlockRun& run : CompareBlocks(patches[i], checksums[i])) {
      if (run.differs) differing_.push_back(std::move(run));
    }
    update_->parts.push_back(std::move(parts[i]));
  }
  return absl::OkStatus();
}

// Each staged box becomes a target in host memory, so it is read and cast as in a fetch.
absl::Status Prefetching::Stage(Sources& sources, const WaitLimit& wait_limit) {
  PendingUpdate& update = *update_;
  uint64_t size = 0;
  uint64_t padded = 0;
  const auto count = [&](uint64_t bytes) { size += bytes, padded += AlignStaged(bytes); };
  for (const Piece& piece : whole_)
    count(piece.box.volume() * SizeOf(update.targets[piece.target].shard.spec.dtype));
  for (const BlockRun& run : differing_) count(run.range.length);
  if (size == 0) return absl::OkStatus();
  if (size > options_.staging_limit)
    return CannotStage(size, "staging_limit is " + FormatByteSize(options_.staging_limit));
  absl::StatusOr<MemoryOwner> memory = AllocateMapped(padded);
  if (!memory.ok()) return CannotStage(size, std::string(memory.status().message()));
  update.staging = *std::move(memory);

  std::vector<Target> staged;
  uint64_t used = 0;
  auto* const start = static_cast<std::byte*>(update.staging.get());
  const auto add = [&](const Piece& piece) -> Piece {
    LocalShard& shard = staged.emplace_back(update.targets[piece.target]).shard;
    shard.spec.box = piece.box;
    shard.view = TensorView(start + used, shard.spec.dtype, piece.box.shape);
    shard.extent = {start + used, shard.view.byte_size()};
    shard.gpu = nullptr;
    used += shard.extent.size();
    update.staged.push_back({piece.target, piece.box, shard.view});
    return {static_cast<uint32_t>(staged.size() - 1), piece.box};
  };
  std::vector<Piece> pieces;
  std::vector<PendingUpdate::Part> parts;
  for (const Piece& piece : whole_) {
    pieces.push_back(add(piece));
    parts.push_back({piece.target, {piece.box}});
    used = AlignStaged(used);
  }
  std::vector<Repair> repairs;
  for (BlockRun& run : differing_) {
    const StridedBytes bytes({start + used, run.range.length});
    Repair& repair = repairs.emplace_back(
        Repair{{}, nullptr, bytes, {0, run.range.length}, std::move(run.checksums)});
    for (const Piece& piece : run.Pieces(update.targets))
      repair.pieces.push_back(pieces.emplace_back(add(piece)));
    used = AlignStaged(used);
  }

  FERRY_ASSIGN_OR_RETURN(auto checksums, update.ChecksumsOf(parts));
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i].patch.checksums = std::move(checksums[i]);
    update.parts.push_back(std::move(parts[i]));
  }
  PieceReader reader(member_, sources, staged, /*replica=*/nullptr, /*progress=*/nullptr);
  FERRY_RETURN_IF_ERROR(reader.Read({}, std::move(pieces), wait_limit));
  FERRY_ASSIGN_OR_RETURN(const uint64_t again,
                         VerifyRepairs(member_, sources, staged, std::move(repairs), wait_limit));
  update.result.bytes_received += reader.bytes_received() + again;
  return absl::OkStatus();
}

}  // namespace tensorferry
