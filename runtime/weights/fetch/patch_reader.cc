#include "runtime/weights/fetch/patch_reader.h"

#include "base/text.h"
#include "tensor/change_coding.h"

namespace tensorferry {
namespace {

// For each source.
constexpr int kPatchCallsInFlight = 4;
// Asking about a smaller piece takes about as many bytes as the piece.
constexpr uint64_t kMinPatchedSize = 128;
// The memory that a source needs for a piece's changes grows with the piece.
constexpr uint64_t kMaxPatchedSize = 2 << 20;
// After so many sources that could not tell, only publishers are asked. Each costs a link.
constexpr size_t kMaxUnknowing = 3;

}  // namespace

absl::Status PatchReader::Read(const std::vector<Piece>& pieces, const WaitLimit& wait_limit) {
  for (const Piece& piece : pieces) {
    for (Box& box :
         Split(piece.box, kMaxPatchedSize / SizeOf(targets_[piece.target].shard.spec.dtype)))
      unassigned_.push_back({piece.target, std::move(box)});
  }
  while (true) {
    if (!unassigned_.empty()) Assign();
    for (auto& [id, queue] : queues_) {
      while (!queue.pieces.empty() && queue.in_flight < kPatchCallsInFlight) AskForBatch(queue);
    }
    if (calls_.idle()) return absl::OkStatus();
    if (!calls_.Await(wait_limit))
      return wait_limit.GaveUp("changes were still to come from " + calls_.ListPeers());
    FERRY_RETURN_IF_ERROR(failure_);
  }
}

std::vector<Assignment> PatchReader::ChooseSources(std::vector<Piece> pieces,
                                                   std::vector<Piece>& uncovered) {
  SortByName(pieces, targets_);
  const auto among = [&](const std::vector<Piece>& needed, auto accept) {
    return sources_.Assign(targets_, needed, uncovered, [&](const v1::Source& source) {
      return !unknowing_.contains(source.offer().id()) && accept(source.offer());
    });
  };
  if (options_.base != sources_.instance().id()) {
    return among(pieces, [&](const v1::Offer& offer) {
      return offer.replica() ? unknowing_.size() < kMaxUnknowing : !offer.borrowed();
    });
  }
  // Checksums alone come from the publishers if they can: a reader's are only of its own memory.
  std::vector<Assignment> chosen =
      among(pieces, [](const v1::Offer& offer) { return !offer.replica(); });
  std::ranges::move(
      among(std::exchange(uncovered, {}), [](const v1::Offer& offer) { return !offer.filling(); }),
      std::back_inserter(chosen));
  return chosen;
}

void PatchReader::Assign() {
  const bool any_delta = options_.link_speed <= 0;
  std::vector<Piece> whole;
  for (Assignment& each : ChooseSources(std::exchange(unassigned_, {}), whole)) {
    // A chain of readers that serve keeps its delta across a fast link, for the slow ones after it.
    const bool gains = any_delta || (sources_.serves() && each.source.offer().replica()) ||
                       sources_.IsBehindSlowLink(each.source);
    Queue& queue = queues_[each.source.offer().id()];
    queue.source = std::move(each.source);
    for (Piece& piece : each.pieces) {
      const bool is_tiny = !any_delta && targets_[piece.target].SizeOf(piece.box) < kMinPatchedSize;
      gains && !is_tiny ? queue.pieces.push_back(std::move(piece))
                        : whole.push_back(std::move(piece));
    }
  }
  for (const Piece& piece : whole) options_.on_whole(piece, /*dense=*/false);
}

void PatchReader::AskForBatch(Queue& queue) {
  v1::PeerRequest request;
  v1::ReadChanges& read = *request.mutable_read_changes();
  std::vector<Piece> batch;
  for (uint64_t size = 0; !queue.pieces.empty() && batch.size() < kMaxPiecesInCall;
       queue.pieces.pop_front()) {
    Piece& piece = queue.pieces.front();
    const Target& target = targets_[piece.target];
    if ((size += target.SizeOf(piece.box)) > kMaxPieceSize) break;
    AddPiece(*read.mutable_pieces(), piece.source_shard, piece.box);
    read.add_dtypes(static_cast<uint32_t>(target.shard.spec.dtype));
    batch.push_back(std::move(piece));
  }
  *read.mutable_pieces()->mutable_fetch() = sources_.AttachTo(queue.source);
  read.set_base(options_.base);
  read.set_link_speed(options_.link_speed);
  ++queue.in_flight;
  auto call = member_.MakeCall(request);
  call->set_answer_is_data();
  calls_.Add(std::move(call), queue.source.member(),
             std::bind_front(&PatchReader::OnAnswer, this, std::ref(queue), std::move(batch)));
}

absl::StatusOr<std::vector<ReceivedPatch>> PatchReader::Decode(const std::vector<Piece>& pieces,
                                                               v1::Patches& answer) const {
  std::vector<ReceivedPatch> received;
  for (int i = 0; i < answer.of_pieces_size(); ++i) {
    v1::Patch& patch = *answer.mutable_of_pieces(i);
    if (patch.kind() != v1::Patch::LISTED) continue;
    const auto& [target, box] = std::tie(pieces[i].target, pieces[i].box);
    const size_t element = SizeOf(targets_[target].shard.spec.dtype);
    if (std::cmp_not_equal(patch.checksums_size(), CountChecksumBlocks(box.volume() * element)))
      return absl::DataLossError("its checksums are malformed");
    FERRY_ASSIGN_OR_RETURN(Changes changes,
                           DecodeChanges(patch.changes(), patch.count(), element, box.volume()));
    received.push_back({target,
                        {box,
                         /*dense=*/false,
                         patch.count(),
                         std::move(*patch.mutable_changes()),
                         {patch.checksums().begin(), patch.checksums().end()}},
                        std::move(changes)});
  }
  return received;
}

void PatchReader::OnAnswer(Queue& queue, const std::vector<Piece>& pieces, const PeerCall& call) {
  --queue.in_flight;
  v1::Patches answer;
  absl::Status status = call.status();
  if (status.ok() &&
      (!answer.ParseFromString(call.answer()) || answer.of_pieces_size() != std::ssize(pieces))) {
    status = absl::DataLossError("its delta is malformed");
  }
  auto received = status.ok() ? Decode(pieces, answer) : status;
  if (!received.ok()) {
    sources_.NoteFailure(queue.source, call.status().ok()
                                           ? WithContext(queue.source.member(), received.status())
                                           : call.status());
    unassigned_.insert(unassigned_.end(), pieces.begin(), pieces.end());
    unassigned_.insert(unassigned_.end(), queue.pieces.begin(), queue.pieces.end());
    queue.pieces.clear();
    return;
  }
  bytes_received_ += call.answer().size();
  for (int i = 0; i < answer.of_pieces_size(); ++i) {
    const v1::Patch::Kind kind = answer.of_pieces(i).kind();
    if (kind == v1::Patch::DENSE) {
      options_.on_whole(pieces[i], /*dense=*/true);
    } else if (kind != v1::Patch::LISTED) {
      unknowing_.insert(queue.source.offer().id());
      unassigned_.push_back(pieces[i]);
    }
  }
  if (failure_.ok()) failure_ = options_.on_patches(*std::move(received));
}

}  // namespace tensorferry
