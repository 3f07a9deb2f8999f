#include "dataplane/transfer/chunker.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/backends/mapped/mapped_exporter.h"
#include "dataplane/transfer/cuda_ipc_exporter.h"
#include "dataplane/transfer/run_grant.h"

namespace tensorferry {
namespace {

// 1 MiB would last only 21 microseconds at 400 Gbit/s.
constexpr size_t kMaxGrantSize = 8 << 20;
constexpr size_t kMaxGrantRuns = kMaxGrantSize / kMinDirectRun;

// A grant's data is its mechanism, and then its description.
ByteBuffer& BeginGrant(ReadMechanism mechanism, ByteBuffer& out) {
  out.Append(std::as_bytes(std::span(&mechanism, 1)));
  return out;
}

RunGrant::Run RunOf(Bytes bytes, uint32_t key) {
  return {reinterpret_cast<uintptr_t>(bytes.data()), static_cast<uint32_t>(bytes.size()), key};
}

void WriteTransportGrant(std::vector<RunGrant::Run> runs, const PayloadRegions::Regions& regions,
                         ByteBuffer& out) {
  RunGrant grant{std::move(runs), {}};
  for (const std::shared_ptr<MemoryRegion>& region : regions) grant.keys.push_back(region->key);
  grant.AppendTo(BeginGrant(ReadMechanism::kTransport, out));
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
  auto piece = std::make_shared<Piece>(Piece{
      payload_.StretchAt(prepared_, Gpu::kStageSize, direct ? kMinDirectGpuRun : UINT64_MAX)});
  Stage(gpu, direct ? Gpu::Place::kOnGpu : Gpu::Place::kPinnedHost, prepared_, piece, on_reading);
  return piece;
}

absl::StatusOr<std::shared_ptr<Chunker::Piece>> Chunker::InPlace(Gpu& gpu) {
  if (path_.gpu_mechanism() == ReadMechanism::kCudaIpc) {
    FERRY_ASSIGN_OR_RETURN(const std::optional<CudaIpcGrant> grant,
                           path_.ipc_exporter().Grant(payload_, prepared_, options_));
    if (!grant) return nullptr;
    auto piece = std::make_shared<Piece>(Piece{.size = grant->layout.size(), .ready = true});
    grant->AppendTo(BeginGrant(ReadMechanism::kCudaIpc, piece->grant));
    return piece;
  }
  const bool is_last = prepared_ + payload_.RunAt(prepared_).size() == payload_.size();
  if (!is_last && !IsLongRun(prepared_, kMinDirectGpuRun)) return nullptr;
  absl::StatusOr<std::shared_ptr<Piece>> piece = GrantRuns(prepared_, &gpu);
  if (piece.ok()) return piece;
  path_.NoteCopying(piece.status());
  return nullptr;
}

bool Chunker::IsLongRun(uint64_t offset, size_t shortest) const {
  return offset < granted_run_end_ || payload_.RunAt(offset).size() >= shortest;
}

absl::StatusOr<std::shared_ptr<Chunker::Piece>> Chunker::GrantRuns(uint64_t offset, Gpu* gpu) {
  MemoryRegistrar& registrar = this->registrar();
  const size_t most_held = registrar.limited() ? registrar.max_region_size() : SIZE_MAX;
  const std::vector<MutableBytes> runs =
      payload_.RunsIn({offset, std::min(kMaxGrantSize, most_held)},
                      gpu != nullptr ? kMinDirectGpuRun : kMinDirectRun, kMaxGrantRuns);
  std::vector<RunGrant::Run> granted;
  granted.reserve(runs.size());
  uint64_t size = 0;
  const auto grant_all_of = [&](MutableBytes run) {
    while (const PayloadRegions::Entry* entry = regions_.At(registrar, gpu, run)) {
      const size_t length = std::min<size_t>(run.size(), entry->end - run.data());
      granted.push_back(RunOf(run.first(length), entry->index));
      size += length;
      if (regions_.was_slow() || regions_.held_bytes() >= most_held) break;
      if (length == run.size()) return true;
      run = run.subspan(length);
    }
    return false;
  };
  if (!std::ranges::all_of(runs, grant_all_of) && granted.empty()) return regions_.failure();
  granted_run_end_ = offset + size - 1 + payload_.RunAt(offset + size - 1).size();
  auto piece =
      std::make_shared<Piece>(Piece{.size = size, .ready = true, .was_slow = regions_.was_slow()});
  piece->regions = regions_.TakeHeld();
  WriteTransportGrant(std::move(granted), piece->regions, piece->grant);
  return piece;
}

std::shared_ptr<Chunker::Piece> Chunker::GrantMapped(uint64_t most) {
  MappedExporter& exporter = path_.mapped_exporter();
  auto piece = std::make_shared<Piece>(Piece{.ready = true, .mapped = true});
  piece->size =
      exporter.Grant(payload_, {offset_, most}, BeginGrant(ReadMechanism::kMapped, piece->grant));
  if (options_.to_gpu) piece->buffer.owner = exporter.CountGrantToGpu(piece->size);
  return piece->size > 0 ? piece : nullptr;
}

std::shared_ptr<Chunker::Piece> Chunker::PackBand(uint64_t size) {
  if (band_ == nullptr) band_ = std::make_shared<ByteBuffer>();
  band_->clear();  // The connection is idle, and so has sent the last.
  payload_.Pack(offset_, band_->Extend(size));
  return std::make_shared<Piece>(
      Piece{.size = size, .buffer = {band_->bytes(), band_}, .ready = true});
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
    if (!region.ok()) return path_.NoteCopying(region.status()), absl::OkStatus();
    piece.regions = {*region};
  } else if (Uses(ReadMechanism::kCudaIpc)) {
    FERRY_ASSIGN_OR_RETURN(const CudaIpcGrant grant, path_.ipc_exporter().Grant(gpu, bytes));
    grant.AppendTo(BeginGrant(ReadMechanism::kCudaIpc, piece.grant));
    return absl::OkStatus();
  } else {
    FERRY_ASSIGN_OR_RETURN(const auto region, RegisterStage(registrar(), gpu, bytes));
    piece.regions = {region};
  }
  WriteTransportGrant({RunOf(bytes, 0)}, piece.regions, piece.grant);
  return absl::OkStatus();
}

std::optional<Chunk> Chunker::Next(const Connection& connection, bool may_grant,
                                   ByteBuffer& scratch) {
  std::optional<Chunk> chunk = pieces_.empty() && payload_.GpuAt(offset_) == nullptr
                                   ? NextOfHost(connection, may_grant, scratch)
                                   : NextOfPiece(connection, may_grant);
  if (!chunk) return std::nullopt;
  chunk->header.offset = offset_;
  if (chunk->header.granted == 0) {
    offset_ += chunk->size();
    path_.meters().copied_bytes += chunk->size();
  }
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
  // Copying a shorter run by itself saves nothing over packing it.
  constexpr size_t kMinUnpackedRun = 32 << 10;
  const bool to_gpu = options_.to_gpu;
  if (const uint64_t mapped = Uses(ReadMechanism::kMapped)
                                  ? MappedExporter::GrantableAt(payload_, offset_, to_gpu)
                                  : 0) {
    if (!may_grant || (to_gpu && !path_.mapped_exporter().may_grant_to_gpu())) return std::nullopt;
    if (std::shared_ptr<Piece> piece = GrantMapped(mapped)) {
      pieces_.push_back(std::move(piece));
      return NextOfPiece(connection, may_grant);
    }
  }
  const bool grants = Uses(ReadMechanism::kTransport) && !host_registration_failed_;
  if (grants && IsLongRun(offset_, kMinDirectRun)) {
    if (!may_grant) return std::nullopt;
    absl::StatusOr<std::shared_ptr<Piece>> piece = GrantRuns(offset_, nullptr);
    if (piece.ok()) {
      pieces_.push_back(*std::move(piece));
      return NextOfPiece(connection, may_grant);
    }
    path_.NoteCopying(piece.status());
    host_registration_failed_ = true;
  }
  const MutableBytes run = payload_.RunAt(offset_);
  const size_t most =
      payload_.StretchAt(offset_, connection.max_send_size(), grants ? kMinDirectRun : UINT64_MAX);
  if (run.size() >= std::min(most, kMinUnpackedRun)) {
    return Chunk{{}, run.first(std::min(most, run.size())), /*reads_payload=*/true};
  }
  if (const uint64_t band = payload_.PreferredPieceAt(offset_); band > most) {
    pieces_.push_back(PackBand(band));
    return NextOfPiece(connection, may_grant);
  }
  if (connection.gathers())
    return Chunk{{}, {}, /*reads_payload=*/true, nullptr, {&payload_, offset_, most}};
  scratch.clear();
  payload_.Pack(offset_, scratch.Extend(most));
  return Chunk{{}, scratch.bytes()};
}

std::optional<Chunk> Chunker::NextOfPiece(const Connection& connection, bool may_grant) {
  if (pieces_.empty() || !pieces_.front()->ready) return std::nullopt;
  const std::shared_ptr<Piece> piece = pieces_.front();
  const bool is_grant = !piece->grant.empty();
  if (is_grant && !may_grant) return std::nullopt;
  const Bytes rest =
      Bytes(is_grant ? piece->grant.bytes() : piece->buffer.bytes).subspan(sent_of_piece_);
  const Bytes data = rest.first(std::min(rest.size(), connection.max_send_size()));
  sent_of_piece_ += data.size();
  uint64_t granted = ChunkHeader::kGrantContinues;
  if (data.size() == rest.size()) {
    pieces_.pop_front();
    sent_of_piece_ = 0;
    granted = piece->size;
  }
  made_grants_ |= is_grant;
  return Chunk{.header = {.granted = is_grant ? granted : 0},
               .data = data,
               .memory = piece,
               .was_slow = piece->was_slow,
               .mapped = piece->mapped};
}

}  // namespace tensorferry
