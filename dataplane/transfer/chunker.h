#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "base/recycling.h"
#include "dataplane/engine/gpu_wait.h"
#include "dataplane/transfer/payload_regions.h"
#include "dataplane/transport/connection.h"
#include "dataplane/transport/link_path.h"
#include "dataplane/wire/byte_buffer.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {

// Large messages take turns by class, each eight times the size of the last.
constexpr int SizeClassOf(uint64_t size) { return static_cast<int>(std::bit_width(size)) / 3; }

// One send of a large message: some of its bytes, or a read grant for them.
struct Chunk {
  ChunkHeader header;
  Bytes data;
  bool reads_payload = false;     // Whether the connection reads it from the caller's memory.
  MemoryOwner memory = nullptr;   // Keeps `data`, or what a grant names, in place.
  ScatteredBytes scattered = {};  // Instead of `data`.
  bool was_slow = false;          // To make, so the engine should poll before the next.
  bool mapped = false;            // It grants mapped memory.

  size_t size() const { return data.size() + scattered.size; }
};

// Cuts a message into chunks, for one pull. Host memory is cut as the connection asks for it. GPU
// memory is prepared a few pieces ahead, so that the GPU's copies overlap the connection's. The
// message owns it. Used under the engine lock.
class Chunker final : public Recycled<Chunker> {
 public:
  Chunker(ProgressEngine& engine, LinkPath& path, const Payload& payload, PullOptions options)
      REQUIRES_ENGINE;

  const PullOptions& options() const { return options_; }
  uint64_t offset() const { return offset_; }
  bool done() const { return offset_ == payload_.size(); }
  bool made_grants() const { return made_grants_; }

  // Prepares GPU memory until `most` pieces are waiting, and returns how many are.
  absl::StatusOr<size_t> PrepareAhead(size_t most, const OnGpuReading& on_reading) REQUIRES_ENGINE;
  // Nothing while it waits for the GPU or for `may_grant`. The chunk may point into `scratch`,
  // so leave that alone while the connection is busy.
  std::optional<Chunk> Next(const Connection& connection, bool may_grant, ByteBuffer& scratch)
      REQUIRES_ENGINE;
  // Instead of Next, for a BulkCarrier. Nothing while it waits for the GPU.
  std::optional<BulkPiece> NextForCarrier() REQUIRES_ENGINE;

 private:
  // Memory that the peer will read, or a packed copy of GPU memory or of a band.
  struct Piece {
    uint64_t size = 0;
    GpuBuffer buffer = {};
    PayloadRegions::Regions regions = {};
    ByteBuffer grant = {};  // Empty if `buffer` is sent instead.
    bool ready = false;
    bool was_slow = false;
    bool mapped = false;
  };

  absl::StatusOr<std::shared_ptr<Piece>> Prepare(Gpu& gpu, const OnGpuReading& on_reading)
      REQUIRES_ENGINE;
  // Null if the next bytes must be staged.
  absl::StatusOr<std::shared_ptr<Piece>> InPlace(Gpu& gpu) REQUIRES_ENGINE;
  // Grants as many of the runs from `offset` on as it can register, and fails if that is none.
  absl::StatusOr<std::shared_ptr<Piece>> GrantRuns(uint64_t offset, Gpu* gpu) REQUIRES_ENGINE;
  // Null if the next bytes are not mapped memory.
  std::shared_ptr<Piece> GrantMapped(uint64_t most) REQUIRES_ENGINE;
  // A chunk holds too few rows of a transposed tensor, so a band of them is packed at once.
  std::shared_ptr<Piece> PackBand(uint64_t size);
  // Whether the run at `offset` is one to grant.
  bool IsLongRun(uint64_t offset, size_t shortest) const;
  // Packs the piece that starts at `offset` into a buffer. Where one on the GPU fails, it uses the
  // host's.
  void Stage(Gpu& gpu, Gpu::Place place, uint64_t offset, const std::shared_ptr<Piece>& piece,
             const OnGpuReading& on_reading) REQUIRES_ENGINE;
  // Lets the peer read the piece's buffer, where the link can.
  absl::Status Share(Gpu& gpu, Gpu::Place place, Piece& piece) REQUIRES_ENGINE;
  // Whether the link has that reader and the receiver takes its grants.
  bool Uses(std::optional<ReadMechanism> mechanism) const;
  MemoryRegistrar& registrar() const {
    return *path_.reader(ReadMechanism::kTransport)->registrar();
  }
  std::optional<Chunk> NextOfHost(const Connection& connection, bool may_grant, ByteBuffer& scratch)
      REQUIRES_ENGINE;
  std::optional<Chunk> NextOfPiece(const Connection& connection, bool may_grant) REQUIRES_ENGINE;

  ProgressEngine& engine_;
  LinkPath& path_;
  const Payload& payload_;
  const PullOptions options_;
  uint64_t offset_ = 0;
  uint64_t prepared_ = 0;  // Where the pieces end.
  std::list<std::shared_ptr<Piece>> pieces_;
  size_t sent_of_piece_ = 0;
  std::shared_ptr<ByteBuffer> band_;
  PayloadRegions regions_;
  uint64_t granted_run_end_ = 0;  // Of the last run that a grant covered, if only in part.
  bool host_registration_failed_ = false;
  bool made_grants_ = false;
};

}  // namespace tensorferry
