#include "dataplane/transfer/chunker.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/engine/gpu_wait.h"

namespace tensorferry {
namespace {

// 1 MiB would last only 21 microseconds at 400 Gbit/s.
constexpr size_t kMaxGrantSize = 8 << 20;

MutableBytes Grantable(MutableBytes run, const MemoryRegion& region) {
  return region.Clip(run.first(std::min(run.size(), kMaxGrantSize)));
}

}  // namespace

Chunker::Chunker(ProgressEngine& engine, LinkPath& path, const Payload& payload,
                 PullOptions options)
    : engine_(engine), path_(path), payload_(payload), options_(options), regions_(payload) {
  if (path.gpu_mechanism() == ReadMechanism::kCudaIpc && options.stages) {
    path.NoteStaging(absl::UnavailableError("the peer cannot map this worker's GPU memory"));
  }
}

MemoryRegistrar* Chunker::RegistrarOf(std::optional<ReadMechanism> mechanism) const {
  if (!mechanism || (options_.readers & BitOf(*mechanism)) == 0) return nullptr;
  RemoteReader* reader = path_.reader(*mechanism);
  return reader != nullptr ? &reader->registrar() : nullptr;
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
  if (MemoryRegistrar* registrar = RegistrarOf(path_.gpu_mechanism())) {
    if (std::shared_ptr<Piece> piece = InPlace(gpu, *registrar)) return piece;
  }
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Piece> piece, Stage(gpu));
  const MutableBytes to = piece->buffer.bytes;
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<GpuEvent> copy,
                         gpu.Pack(payload_.SlicesAt(prepared_, to.size()), to.data()));
  AfterCopy(engine_, std::move(copy), [piece, packed = on_packing()](const absl::Status& status) {
    piece->ready = status.ok();
    packed(status);
  });
  return piece;
}

std::shared_ptr<Chunker::Piece> Chunker::InPlace(Gpu& gpu, MemoryRegistrar& registrar) {
  const MutableBytes run = payload_.RunAt(prepared_);
  if (run.size() < kMinDirectRun && prepared_ + run.size() < payload_.size()) return nullptr;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> region = regions_.OnGpuAt(registrar, gpu, run);
  if (!region.ok()) {
    path_.NoteCopying(region.status());
    return nullptr;
  }
  return std::make_shared<Piece>(
      Piece{{Grantable(run, **region), nullptr}, *region, true, *path_.gpu_mechanism()});
}

absl::StatusOr<std::shared_ptr<Chunker::Piece>> Chunker::Stage(Gpu& gpu) {
  auto piece = std::make_shared<Piece>();
  if (MemoryRegistrar* registrar = RegistrarOf(path_.gpu_mechanism())) {
    const uint64_t size = payload_.StretchAt(prepared_, Gpu::kStageSize, kMinDirectRun);
    FERRY_ASSIGN_OR_RETURN(piece->buffer, gpu.AllocateStaging(size, Gpu::Place::kOnGpu));
    const auto region = RegisterStage(*registrar, gpu, piece->buffer.bytes);
    if (region.ok()) {
      piece->region = *region;
      piece->mechanism = *path_.gpu_mechanism();
      return piece;
    }
    path_.NoteStaging(region.status());
  }
  FERRY_RETURN_IF_ERROR(path_.CheckMayStage());
  const uint64_t size = payload_.StretchAt(prepared_, Gpu::kStageSize);
  FERRY_ASSIGN_OR_RETURN(piece->buffer, gpu.AllocateStaging(size, Gpu::Place::kPinnedHost));
  MemoryRegistrar* registrar = RegistrarOf(ReadMechanism::kTransport);
  if (registrar != nullptr && size >= kMinDirectRun) {
    const auto region = registrar->Register(piece->buffer.bytes);
    region.ok() ? void(piece->region = *region) : path_.NoteCopying(region.status());
  }
  return piece;
}

std::optional<Chunk> Chunker::Next(const Connection& connection, bool may_grant,
                                   ByteBuffer& scratch) {
  std::optional<Chunk> chunk = payload_.GpuAt(offset_) == nullptr
                                   ? NextOfHost(connection, may_grant, scratch)
                                   : NextOfPiece(connection, may_grant, scratch);
  if (!chunk) return std::nullopt;
  chunk->header.offset = offset_;
  offset_ += chunk->header.granted > 0 ? chunk->header.granted : chunk->size();
  return chunk;
}

std::optional<Chunk> Chunker::NextOfHost(const Connection& connection, bool may_grant,
                                         ByteBuffer& scratch) {
  const MutableBytes run = payload_.RunAt(offset_);
  MemoryRegistrar* registrar = RegistrarOf(ReadMechanism::kTransport);
  if (registrar != nullptr && !host_registration_failed_ && run.size() >= kMinDirectRun) {
    if (!may_grant) return std::nullopt;
    const auto region = regions_.At(*registrar, run);
    if (region.ok())
      return Grant(ReadMechanism::kTransport, Grantable(run, **region), **region, *region, scratch);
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
    return Grant(piece->mechanism, piece->buffer.bytes, *piece->region, piece, scratch);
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

// A grant's data is its mechanism, its address and its key.
Chunk Chunker::Grant(ReadMechanism mechanism, Bytes bytes, const MemoryRegion& region,
                     MemoryOwner memory, ByteBuffer& scratch) {
  made_grants_ = true;
  const auto address = reinterpret_cast<uint64_t>(bytes.data());
  scratch.clear();
  scratch.Append(std::as_bytes(std::span(&mechanism, 1)));
  scratch.Append(std::as_bytes(std::span(&address, 1)));
  scratch.Append(std::as_bytes(std::span(region.key)));
  return {{.granted = bytes.size()}, scratch.bytes(), /*reads_payload=*/false, std::move(memory)};
}

}  // namespace tensorferry
