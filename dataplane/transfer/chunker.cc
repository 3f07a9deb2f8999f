#include "dataplane/transfer/chunker.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/engine/gpu_wait.h"
#include "dataplane/link/link.h"

namespace tensorferry {
namespace {

// 1 MiB would last only 21 microseconds at 400 Gbit/s.
constexpr size_t kLargestOffer = 8 << 20;

MutableBytes Offerable(MutableBytes run, const MemoryRegion& pinned) {
  return pinned.Clip(run.first(std::min(run.size(), kLargestOffer)));
}

}  // namespace

Chunker::Chunker(Link& link, const Payload& payload, PullTerms terms)
    : link_(link), payload_(payload), terms_(terms) {
  if (link.path().gpu == GpuPath::kCudaIpc && terms.stages) {
    link.NoteStaging(absl::UnavailableError("the peer cannot map this worker's GPU memory"));
  }
}

PayloadRegions& Chunker::pins(MemoryRegistrar& registrar) {
  return pins_ ? *pins_ : pins_.emplace(registrar, payload_);
}

MemoryRegistrar* Chunker::gpu_pinner() const {
  return terms_.takes_offers ? link_.gpu_pinner() : nullptr;
}

absl::StatusOr<size_t> Chunker::PrepareAhead(size_t most, const OnPacking& on_packing) {
  prepared_ = std::max(prepared_, offset_);
  while (pieces_.size() < most && prepared_ < payload_.size()) {
    Gpu* gpu = payload_.GpuAt(prepared_);
    if (gpu == nullptr) break;
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Piece> piece, Prepare(*gpu, on_packing));
    prepared_ += piece->buffer.bytes.size();
    pieces_.push_back(std::move(piece));
  }
  return pieces_.size();
}

absl::StatusOr<std::shared_ptr<Chunker::Piece>> Chunker::Prepare(Gpu& gpu,
                                                                 const OnPacking& on_packing) {
  if (MemoryRegistrar* registrar = gpu_pinner()) {
    if (std::shared_ptr<Piece> piece = InPlace(gpu, *registrar)) return piece;
  }
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Piece> piece, Stage(gpu));
  const MutableBytes to = piece->buffer.bytes;
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<GpuEvent> copy,
                         gpu.Pack(payload_.SlicesAt(prepared_, to.size()), to.data()));
  AfterCopy(link_.engine(), std::move(copy),
            [piece, packed = on_packing()](const absl::Status& status) {
              piece->ready = status.ok();
              packed(status);
            });
  return piece;
}

std::shared_ptr<Chunker::Piece> Chunker::InPlace(Gpu& gpu, MemoryRegistrar& registrar) {
  const MutableBytes run = payload_.RunAt(prepared_);
  if (run.size() < kShortestDirectRun && prepared_ + run.size() < payload_.size()) return nullptr;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> pinned = pins(registrar).OnGpuAt(gpu, run);
  if (!pinned.ok()) {
    link_.NoteCopying(pinned.status());
    return nullptr;
  }
  return std::make_shared<Piece>(Piece{{Offerable(run, **pinned), nullptr}, *pinned, true});
}

absl::StatusOr<std::shared_ptr<Chunker::Piece>> Chunker::Stage(Gpu& gpu) {
  auto piece = std::make_shared<Piece>();
  if (MemoryRegistrar* registrar = gpu_pinner()) {
    const uint64_t size = payload_.StretchAt(prepared_, Gpu::kStageSize, kShortestDirectRun);
    FERRY_ASSIGN_OR_RETURN(piece->buffer, gpu.Stage(size, Gpu::Place::kOnGpu));
    const auto pinned = PinStage(*registrar, gpu, piece->buffer.bytes);
    if (pinned.ok()) return piece->pinned = *pinned, piece;
    link_.NoteStaging(pinned.status());
  }
  FERRY_RETURN_IF_ERROR(link_.CheckMayStage());
  const uint64_t size = payload_.StretchAt(prepared_, Gpu::kStageSize);
  FERRY_ASSIGN_OR_RETURN(piece->buffer, gpu.Stage(size, Gpu::Place::kPinnedHost));
  if (terms_.takes_offers && link_.fetcher() != nullptr && size >= kShortestDirectRun) {
    const auto pinned = link_.fetcher()->registrar().Pin(piece->buffer.bytes);
    pinned.ok() ? void(piece->pinned = *pinned) : link_.NoteCopying(pinned.status());
  }
  return piece;
}

std::optional<Chunk> Chunker::Next(const Connection& connection, bool may_offer,
                                   ByteBuffer& scratch) {
  std::optional<Chunk> chunk = payload_.GpuAt(offset_) == nullptr
                                   ? NextOfHost(connection, may_offer, scratch)
                                   : NextOfPiece(connection, may_offer, scratch);
  if (!chunk) return std::nullopt;
  chunk->header.offset = offset_;
  offset_ += chunk->header.offered > 0 ? chunk->header.offered : chunk->size();
  return chunk;
}

std::optional<Chunk> Chunker::NextOfHost(const Connection& connection, bool may_offer,
                                         ByteBuffer& scratch) {
  const MutableBytes run = payload_.RunAt(offset_);
  if (terms_.takes_offers && !host_pin_failed_ && link_.fetcher() != nullptr &&
      run.size() >= kShortestDirectRun) {
    if (!may_offer) return std::nullopt;
    const auto pinned = pins(link_.fetcher()->registrar()).At(run);
    if (pinned.ok()) return Offer(Offerable(run, **pinned), **pinned, *pinned, scratch);
    link_.NoteCopying(pinned.status());
    host_pin_failed_ = true;
  }
  const size_t most = payload_.StretchAt(offset_, connection.max_send_size());
  if (run.size() >= std::min(most, kShortestDirectRun)) {
    return Chunk{{}, run.first(std::min(most, run.size())), /*reads_payload=*/true};
  }
  if (connection.gathers())
    return Chunk{{}, {}, /*reads_payload=*/true, nullptr, {&payload_, offset_, most}};
  scratch.clear();
  payload_.Pack(offset_, scratch.Extend(most));
  return Chunk{{}, scratch.bytes()};
}

std::optional<Chunk> Chunker::NextOfPiece(const Connection& connection, bool may_offer,
                                          ByteBuffer& scratch) {
  if (pieces_.empty() || !pieces_.front()->ready) return std::nullopt;
  const std::shared_ptr<Piece> piece = pieces_.front();
  if (piece->pinned != nullptr) {
    if (!may_offer) return std::nullopt;
    pieces_.pop_front();
    return Offer(piece->buffer.bytes, *piece->pinned, piece, scratch);
  }
  const Bytes rest = piece->buffer.bytes.subspan(sent_of_piece_);
  const Bytes data = rest.first(std::min(rest.size(), connection.max_send_size()));
  sent_of_piece_ += data.size();
  if (data.size() == rest.size()) {
    pieces_.pop_front();
    sent_of_piece_ = 0;
  }
  return Chunk{{}, data, /*reads_payload=*/false, piece};
}

Chunk Chunker::Offer(Bytes bytes, const MemoryRegion& pinned, std::shared_ptr<void> held,
                     ByteBuffer& scratch) {
  made_offers_ = true;
  const auto address = reinterpret_cast<uint64_t>(bytes.data());
  scratch.clear();
  scratch.Append(std::as_bytes(std::span(&address, 1)));
  scratch.Append(std::as_bytes(std::span(pinned.key)));
  return {{.offered = bytes.size()}, scratch.bytes(), /*reads_payload=*/false, std::move(held)};
}

}  // namespace tensorferry
