#include "dataplane/transfer/chunker.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/transfer/cuda_ipc_exporter.h"

namespace tensorferry {
namespace {

// 1 MiB would last only 21 microseconds at 400 Gbit/s.
constexpr size_t kMaxGrantSize = 8 << 20;

MutableBytes Grantable(MutableBytes run, const MemoryRegion& region) {
  return region.Clip(run.first(std::min(run.size(), kMaxGrantSize)));
}

// A grant's data is its mechanism, its address and then its key.
void BeginGrant(ReadMechanism mechanism, const void* address, ByteBuffer& out) {
  out.clear();
  out.Append(std::as_bytes(std::span(&mechanism, 1)));
  out.Append(std::as_bytes(std::span(&address, 1)));
}

void WriteGrant(const CudaIpcGrant& grant, ByteBuffer& out) {
  BeginGrant(ReadMechanism::kCudaIpc, nullptr, out);
  grant.AppendTo(out);
}

}  // namespace

Chunker::Chunker(ProgressEngine& engine, LinkPath& path, const Payload& payload,
                 PullOptions options)
    : engine_(engine), path_(path), payload_(payload), options_(options), regions_(payload) {
  if (path.gpu_mechanism() == ReadMechanism::kCudaIpc && options.stages) {
    path.NoteStaging(absl::UnavailableError("the peer cannot map this worker's GPU memory"));
  }
}

bool Chunker::Uses(std::optional<ReadMechanism> mechanism) const {
  return mechanism && (options_.readers & BitOf(*mechanism)) != 0 &&
         path_.reader(*mechanism) != nullptr;
}

absl::StatusOr<size_t> Chunker::PrepareAhead(size_t most, const OnGpuReading& on_reading) {
  prepared_ = std::max(prepared_, offset_);
  while (pieces_.size() < most && prepared_ < payload_.size()) {
    Gpu* gpu = payload_.GpuAt(prepared_);
    if (gpu == nullptr) break;
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Piece> piece, Prepare(*gpu, on_reading));
    FERRY_RETURN_IF_ERROR(payload_.CheckMemory(prepared_, piece->size));
    prepared_ += piece->size;
    pieces_.push_back(std::move(piece));
  }
  return pieces_.size();
}

absl::StatusOr<std::shared_ptr<Chunker::Piece>> Chunker::Prepare(Gpu& gpu,
                                                                 const OnGpuReading& on_reading) {
  const bool direct = Uses(path_.gpu_mechanism());
  if (!direct) {
    FERRY_RETURN_IF_ERROR(path_.CheckMayStage());
  } else if (auto piece = InPlace(gpu); !piece.ok() || *piece != nullptr) {
    return piece;
  }
  auto piece = std::make_shared<Piece>(
      Piece{payload_.StretchAt(prepared_, Gpu::kStageSize, direct ? kMinDirectRun : UINT64_MAX)});
  Stage(gpu, direct ? Gpu::Place::kOnGpu : Gpu::Place::kPinnedHost, prepared_, piece, on_reading);
  return piece;
}

absl::StatusOr<std::shared_ptr<Chunker::Piece>> Chunker::InPlace(Gpu& gpu) {
  if (path_.gpu_mechanism() == ReadMechanism::kCudaIpc) {
    FERRY_ASSIGN_OR_RETURN(const std::optional<CudaIpcGrant> grant,
                           path_.exporter()->Grant(payload_, prepared_, options_));
    if (!grant) return nullptr;
    auto piece = std::make_shared<Piece>(Piece{.size = grant->layout.size(), .ready = true});
    WriteGrant(*grant, piece->ipc_grant);
    return piece;
  }
  const MutableBytes run = payload_.RunAt(prepared_);
  if (run.size() < kMinDirectRun && prepared_ + run.size() < payload_.size()) return nullptr;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> region = regions_.OnGpuAt(registrar(), gpu, run);
  if (!region.ok()) {
    path_.NoteCopying(region.status());
    return nullptr;
  }
  const MutableBytes bytes = Grantable(run, **region);
  return std::make_shared<Piece>(Piece{bytes.size(), {bytes, nullptr}, *region, {}, true});
}

void Chunker::Stage(Gpu& gpu, Gpu::Place place, uint64_t offset,
                    const std::shared_ptr<Piece>& piece, const OnGpuReading& on_reading) {
  const auto pack = [this, &gpu, place, offset, weak = std::weak_ptr(piece),
                     on_reading](const absl::StatusOr<GpuBuffer>& buffer) REQUIRES_ENGINE {
    const std::shared_ptr<Piece> own = weak.lock();
    if (own == nullptr) return;  // It has gone with this chunker.
    absl::Status status = buffer.ok() ? payload_.CheckMemory(offset, own->size) : buffer.status();
    if (status.ok()) {
      own->buffer = *buffer;
      status = Share(gpu, place, *own);
      if (!status.ok()) {
        path_.NoteStaging(status);
        status = path_.CheckMayStage();
        if (status.ok()) return Stage(gpu, Gpu::Place::kPinnedHost, offset, own, on_reading);
      }
    }
    // An error is reported from a later poll too, since it ends this chunker.
    const auto failed = std::make_shared<GpuEvent>();
    failed->End(status);
    AfterCopy(engine_,
              status.ok()
                  ? gpu.CopyOut({payload_.LayoutAt(offset, own->size), Layout(buffer->bytes)})
                  : failed,
              [own, read = on_reading()](const absl::Status& outcome) {
                own->ready = outcome.ok();
                read(outcome);
              });
  };
  WithStaging(engine_, gpu, piece->size, place, pack);
}

absl::Status Chunker::Share(Gpu& gpu, Gpu::Place place, Piece& piece) {
  const MutableBytes bytes = piece.buffer.bytes;
  if (place == Gpu::Place::kPinnedHost) {
    if (!Uses(ReadMechanism::kTransport) || piece.size < kMinDirectRun) return absl::OkStatus();
    const auto region = registrar().Register(bytes);
    region.ok() ? void(piece.region = *region) : path_.NoteCopying(region.status());
  } else if (Uses(ReadMechanism::kCudaIpc)) {
    FERRY_ASSIGN_OR_RETURN(const CudaIpcGrant grant, path_.exporter()->Grant(gpu, bytes));
    WriteGrant(grant, piece.ipc_grant);
  } else {
    FERRY_ASSIGN_OR_RETURN(piece.region, RegisterStage(registrar(), gpu, bytes));
  }
  return absl::OkStatus();
}

std::optional<Chunk> Chunker::Next(const Connection& connection, bool may_grant,
                                   ByteBuffer& scratch) {
  std::optional<Chunk> chunk = payload_.GpuAt(offset_) == nullptr
                                   ? NextOfHost(connection, may_grant, scratch)
                                   : NextOfPiece(connection, may_grant, scratch);
  if (!chunk) return std::nullopt;
  chunk->header.offset = offset_;
  if (chunk->header.granted == 0) offset_ += chunk->size();
  if (chunk->header.is_grant()) offset_ += chunk->header.granted;
  return chunk;
}

std::optional<BulkPiece> Chunker::NextForCarrier() {
  BulkPiece next{.offset = offset_, .source = &payload_};
  if (payload_.GpuAt(offset_) == nullptr) {
    next.size = payload_.StretchAt(offset_, options_.to_gpu ? Gpu::kStageSize : UINT64_MAX);
  } else if (!pieces_.empty() && pieces_.front()->ready) {
    const GpuBuffer& buffer = pieces_.front()->buffer;
    const auto copy = std::make_shared<std::pair<Payload, MemoryOwner>>(Payload(), buffer.owner);
    copy->first.Append(StridedBytes(buffer.bytes));
    next = {offset_, buffer.bytes.size(), &copy->first, /*is_copy=*/true, copy};
    pieces_.pop_front();
  } else {
    return std::nullopt;
  }
  offset_ += next.size;
  return next;
}

std::optional<Chunk> Chunker::NextOfHost(const Connection& connection, bool may_grant,
                                         ByteBuffer& scratch) {
  const MutableBytes run = payload_.RunAt(offset_);
  if (Uses(ReadMechanism::kTransport) && !host_registration_failed_ &&
      run.size() >= kMinDirectRun) {
    if (!may_grant) return std::nullopt;
    const auto region = regions_.At(registrar(), run);
    if (region.ok()) return Grant(Grantable(run, **region), **region, *region, scratch);
    path_.NoteCopying(region.status());
    host_registration_failed_ = true;
  }
  const size_t most = payload_.StretchAt(offset_, connection.max_send_size());
  if (run.size() >= std::min(most, kMinDirectRun)) {
    return Chunk{{}, run.first(std::min(most, run.size())), /*reads_payload=*/true};
  }
  if (connection.gathers())
    return Chunk{{}, {}, /*reads_payload=*/true, nullptr, {&payload_, offset_, most}};
  scratch.clear();
  payload_.Pack(offset_, scratch.Extend(most));
  return Chunk{{}, scratch.bytes()};
}

std::optional<Chunk> Chunker::NextOfPiece(const Connection& connection, bool may_grant,
                                          ByteBuffer& scratch) {
  if (pieces_.empty() || !pieces_.front()->ready) return std::nullopt;
  const std::shared_ptr<Piece> piece = pieces_.front();
  if (piece->region != nullptr) {
    if (!may_grant) return std::nullopt;
    pieces_.pop_front();
    return Grant(piece->buffer.bytes, *piece->region, piece, scratch);
  }
  const bool is_grant = !piece->ipc_grant.empty();
  if (is_grant && !may_grant) return std::nullopt;
  const Bytes rest =
      Bytes(is_grant ? piece->ipc_grant.bytes() : piece->buffer.bytes).subspan(sent_of_piece_);
  const Bytes data = rest.first(std::min(rest.size(), connection.max_send_size()));
  sent_of_piece_ += data.size();
  uint64_t granted = ChunkHeader::kGrantContinues;
  if (data.size() == rest.size()) {
    pieces_.pop_front();
    sent_of_piece_ = 0;
    granted = piece->size;
  }
  made_grants_ |= is_grant;
  return Chunk{{.granted = is_grant ? granted : 0}, data, /*reads_payload=*/false, piece};
}

Chunk Chunker::Grant(Bytes bytes, const MemoryRegion& region, MemoryOwner memory,
                     ByteBuffer& scratch) {
  made_grants_ = true;
  BeginGrant(ReadMechanism::kTransport, bytes.data(), scratch);
  scratch.Append(std::as_bytes(std::span(region.key)));
  return {{.granted = bytes.size()}, scratch.bytes(), /*reads_payload=*/false, std::move(memory)};
}

}  // namespace tensorferry
