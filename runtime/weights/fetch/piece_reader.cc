#include "runtime/weights/fetch/piece_reader.h"

#include "devices/blocking_ops.h"

namespace tensorferry {
namespace {

constexpr int kBatchesInFlight = 4;  // For each source.
constexpr int kMaxStagings = 4;

// Keeps the next piece in a staging buffer aligned.
uint64_t Padded(uint64_t size) { return (size + 15) / 16 * 16; }

}  // namespace

PieceReader::PieceReader(const MemberContext& member, Sources& sources,
                         const std::vector<Target>& targets, OfferedVersion* replica,
                         FetchProgress* progress)
    : member_(member),
      sources_(sources),
      targets_(targets),
      replica_(replica),
      progress_(progress),
      calls_(member) {}

// Borrowed memory may have changed while it was read. A source that has gone cannot tell.
absl::Status PieceReader::ConfirmUnchanged(const WaitLimit& wait_limit) {
  for (const auto& [id, queue] : queues_) {
    if (!queue.source.offer().borrowed() || !queue.delivered) continue;
    std::shared_ptr<PeerCall> confirm = sources_.MakeConfirmCall(queue.source);
    if (confirm == nullptr) continue;
    calls_.Add(std::move(confirm), queue.source.member(), [this](const PeerCall& call) {
      if (absl::IsFailedPrecondition(call.status())) failure_.Update(call.status());
    });
  }
  FERRY_RETURN_IF_ERROR(calls_.AwaitAll(wait_limit, "", " has not confirmed its bytes"));
  return failure_;
}

uint64_t PieceReader::SizeOf(const Piece& piece) {
  return piece.box.volume() * tensorferry::SizeOf(piece.dtype);
}

absl::Status PieceReader::Read(std::vector<Assignment> assignments, std::vector<Piece> unassigned,
                               const WaitLimit& wait_limit) {
  total_size_ = SizeToFill(targets_);
  unassigned_ = std::move(unassigned);
  Enqueue(std::move(assignments));
  while (true) {
    if (!unassigned_.empty()) FERRY_RETURN_IF_ERROR(Reassign(wait_limit));
    FERRY_RETURN_IF_ERROR(AskForMore());
    if (calls_.idle()) return ConfirmUnchanged(wait_limit);
    if (!calls_.Await(wait_limit))
      return wait_limit.GaveUp("bytes were still to come from " + calls_.ListPeers());
    FERRY_RETURN_IF_ERROR(failure_);
  }
}

void PieceReader::Enqueue(std::vector<Assignment> assignments) {
  for (Assignment& assignment : assignments) {
    Queue& queue = queues_[assignment.source.offer().id()];
    queue.source = std::move(assignment.source);
    if (queue.pieces.empty()) queue.pieces.swap(assignment.pieces);
    queue.pieces.insert(queue.pieces.end(), assignment.pieces.begin(), assignment.pieces.end());
  }
}

absl::Status PieceReader::Reassign(const WaitLimit& wait_limit) {
  std::vector<Piece> needed = std::exchange(unassigned_, {});
  SortByName(needed, targets_);
  std::vector<Piece> uncovered;
  Enqueue(sources_.Assign(targets_, needed, uncovered));
  if (uncovered.empty()) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(sources_.Refresh(wait_limit));
  needed = std::exchange(uncovered, {});
  Enqueue(sources_.Assign(targets_, needed, uncovered));
  if (uncovered.empty()) return absl::OkStatus();
  return WithContext("no other source has " + Quoted(targets_[uncovered[0].target].shard.spec.name),
                     sources_.Loss());
}

// Asks the sources in turn, so that all get a share of the few staging buffers.
absl::Status PieceReader::AskForMore() {
  for (int depth = 1; depth <= kBatchesInFlight; ++depth) {
    for (auto& [id, queue] : queues_) {
      if (!queue.pieces.empty() && queue.in_flight < depth)
        FERRY_RETURN_IF_ERROR(AskForBatch(queue));
    }
  }
  return absl::OkStatus();
}

bool PieceReader::TakeStaging(Batch& batch) {
  if (batch.staging != nullptr) return true;
  if (spare_stagings_.empty()) {
    if (stagings_ == kMaxStagings) return false;
    ++stagings_;
    spare_stagings_.emplace_back(new std::byte[kMaxPieceSize]);
  }
  batch.staging = std::move(spare_stagings_.back());
  spare_stagings_.pop_back();
  return true;
}

absl::Status PieceReader::AskForBatch(Queue& queue) {
  v1::PeerRequest request;
  v1::ReadShards& read = *request.mutable_read_shards();
  Batch batch;
  Payload destination;
  uint64_t staged = 0;
  for (; !queue.pieces.empty() && batch.pieces.size() < kMaxPiecesInCall;
       queue.pieces.pop_front()) {
    Piece& piece = queue.pieces.front();
    const Target& target = targets_[piece.target];
    const uint64_t size = SizeOf(piece);
    if (size > kMaxPieceSize) return absl::InternalError("a piece is too large for any batch");
    if (std::max(batch.size, staged) + size > kMaxPieceSize) break;
    if (IsCast(piece) && !TakeStaging(batch)) break;
    Gpu* gpu = target.shard.gpu;
    if (IsCast(piece) && gpu != nullptr && !batch.on_gpus.contains(gpu)) {
      FERRY_ASSIGN_OR_RETURN(batch.on_gpus[gpu],
                             gpu->AllocateStaging(kMaxPieceSize, Gpu::Place::kOnGpu));
    }
    FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, target.shard.BytesOf(piece.box));
    if (!IsCast(piece)) {
      destination.Append(std::move(bytes), gpu);
    } else if (gpu != nullptr) {
      destination.Append(batch.StagedOn(*gpu, staged, size), gpu);
    } else {
      destination.AppendCast(batch.host_casts.emplace_back(std::make_shared<CastingDestination>(
          std::move(bytes), target.shard.spec.dtype, piece.dtype, batch.staging.get() + staged)));
    }
    if (IsCast(piece)) staged += Padded(size);
    batch.size += size;
    AddPiece(read, piece.source_shard, piece.box);
    batch.pieces.push_back(std::move(piece));
  }
  if (batch.pieces.empty()) return absl::OkStatus();

  destination.set_whole_size(total_size_);
  *read.mutable_fetch() = sources_.AttachTo(queue.source);
  auto call = member_.MakeCall(request);
  call->SetAnswerDestination(std::move(destination));
  ++queue.in_flight;
  calls_.Add(std::move(call), queue.source.member(),
             [this, &queue, batch = std::move(batch)](const PeerCall& ended) {
               OnBatch(queue, batch, ended.status());
             });
  return absl::OkStatus();
}

StridedBytes PieceReader::Batch::StagedOn(Gpu& gpu, uint64_t offset, uint64_t length) const {
  return StridedBytes(on_gpus.at(&gpu).bytes.subspan(offset, length));
}

absl::Status PieceReader::Cast(const Batch& batch) const {
  for (const auto& cast : batch.host_casts) FERRY_RETURN_IF_ERROR(cast->Finish());
  std::map<std::tuple<Gpu*, DType, DType>, GpuCopy> launches;
  uint64_t offset = 0;
  for (const Piece& piece : batch.pieces) {
    const Target& target = targets_[piece.target];
    if (!IsCast(piece)) continue;
    Gpu* gpu = target.shard.gpu;
    const uint64_t start = std::exchange(offset, offset + Padded(SizeOf(piece)));
    if (gpu == nullptr) continue;
    const StridedBytes from = batch.StagedOn(*gpu, start, SizeOf(piece));
    FERRY_ASSIGN_OR_RETURN(const StridedBytes to, target.shard.BytesOf(piece.box));
    if (to.guard() != nullptr) FERRY_RETURN_IF_ERROR(to.guard()->Check());
    GpuCopy& copy = launches[{gpu, piece.dtype, target.shard.spec.dtype}];
    copy.from_dtype = piece.dtype;
    copy.to_dtype = target.shard.spec.dtype;
    copy.from.Append(from, {0, from.size()});
    copy.to.Append(to, {0, to.size()});
  }
  for (auto& [key, copy] : launches) {
    FERRY_RETURN_IF_ERROR(AwaitGpu(*std::get<Gpu*>(key)->CopyIn(std::move(copy)), {}).status());
  }
  return absl::OkStatus();
}

void PieceReader::OnBatch(Queue& queue, const Batch& batch, const absl::Status& status) {
  --queue.in_flight;
  if (batch.staging != nullptr) spare_stagings_.push_back(batch.staging);
  if (!status.ok()) {
    // No other source helps if a destination has lost its memory.
    for (const Piece& piece : batch.pieces) {
      const internal::MemoryGuard* guard = targets_[piece.target].shard.view.guard;
      if (guard != nullptr) failure_.Update(guard->Check());
    }
    sources_.NoteFailure(queue.source, status);
    unassigned_.insert(unassigned_.end(), batch.pieces.begin(), batch.pieces.end());
    unassigned_.insert(unassigned_.end(), queue.pieces.begin(), queue.pieces.end());
    queue.pieces.clear();
    return;
  }
  queue.delivered = true;
  failure_.Update(Cast(batch));
  if (!failure_.ok()) return;
  bytes_received_ += batch.size;
  for (const Piece& piece : batch.pieces) {
    if (progress_ != nullptr) progress_->done += targets_[piece.target].SizeOf(piece.box);
  }
  if (replica_ == nullptr) return;
  const ProgressEngine::Lock lock(*member_.engine);
  for (const Piece& piece : batch.pieces)
    replica_->fill_state().Note(FillState::kFilled, piece.target, piece.box);
  replica_->AnswerWhatIsFilled();
}

}  // namespace tensorferry
