#include "runtime/weights/fetch/patching.h"

#include "devices/change_ops.h"

namespace tensorferry {

Patching::Patching(const MemberContext& member, const std::vector<Target>& targets,
                   OfferedVersion* replica, ReceivedDelta* passed_on, FetchProgress* progress)
    : member_(member),
      targets_(targets),
      replica_(replica),
      passed_on_(passed_on),
      progress_(progress) {}

absl::StatusOr<uint64_t> Patching::Run(Sources& sources, const FetchedMemory::Base& base,
                                       double link_speed, const WaitLimit& wait_limit) {
  std::vector<Piece> held;
  for (Piece& piece : PiecesOf(targets_))
    base.held_by[piece.target] ? held.push_back(std::move(piece)) : OnWhole(piece, /*dense=*/false);
  PatchReader reader(
      member_, sources, targets_,
      {base.version.instance, link_speed, std::bind_front(&Patching::OnPatches, this),
       std::bind_front(&Patching::OnWhole, this)});
  FERRY_RETURN_IF_ERROR(reader.Read(held, wait_limit));
  NoteProgress();
  return reader.bytes_received();
}

void Patching::OnWhole(const Piece& piece, bool dense) {
  whole_.push_back({piece.target, piece.box});
  known_.push_back(whole_.back());
  if (dense) PassOn(piece.target, {piece.box, dense});
}

void Patching::PassOn(uint32_t target, Patch patch) {
  if (passed_on_ != nullptr) passed_on_->Add(replica_->ServedShardOf(target), std::move(patch));
}

absl::Status Patching::OnPatches(std::vector<ReceivedPatch> patches) {
  std::vector<StridedBytes> bytes(patches.size());
  std::vector<std::vector<uint64_t>> checksums(patches.size());
  ChangeBatch batch;
  for (size_t i = 0; i < patches.size(); ++i) {
    const LocalShard& shard = targets_[patches[i].target].shard;
    FERRY_ASSIGN_OR_RETURN(bytes[i], shard.BytesOf(patches[i].patch.box));
    batch.Apply(shard.gpu, patches[i].changes, bytes[i]);
    batch.Checksum(shard.gpu, bytes[i], {0, bytes[i].size()}, checksums[i]);
  }
  FERRY_RETURN_IF_ERROR(batch.Finish());
  for (size_t i = 0; i < patches.size(); ++i) {
    for (BlockRun& run : CompareBlocks(patches[i], checksums[i])) {
      std::vector<Piece> pieces = run.Pieces(targets_);
      std::vector<Piece>& list = run.differs ? whole_ : filled_;
      list.insert(list.end(), pieces.begin(), pieces.end());
      if (!run.differs) continue;
      repairs_.push_back({std::move(pieces), targets_[run.target].shard.gpu, bytes[i], run.range,
                          std::move(run.checksums)});
    }
    known_.push_back({patches[i].target, patches[i].patch.box});
    PassOn(patches[i].target, std::move(patches[i].patch));
  }
  NoteProgress();
  return absl::OkStatus();
}

void Patching::NoteProgress() {
  const std::vector<Piece> known = std::exchange(known_, {});
  const std::vector<Piece> filled = std::exchange(filled_, {});
  for (const Piece& piece : filled) {
    if (progress_ != nullptr) progress_->done += targets_[piece.target].SizeOf(piece.box);
  }
  if (replica_ == nullptr) return;
  const ProgressEngine::Lock lock(*member_.engine);
  FillState& state = replica_->fill_state();
  for (const Piece& piece : known) state.Note(FillState::kPatchKnown, piece.target, piece.box);
  for (const Piece& piece : filled) state.Note(FillState::kFilled, piece.target, piece.box);
  replica_->AnswerWhatIsFilled();
}

}  // namespace tensorferry
