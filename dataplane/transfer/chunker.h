#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "base/recycling.h"
#include "dataplane/transfer/payload_regions.h"
#include "dataplane/transport/connection.h"
#include "dataplane/wire/byte_buffer.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {

class Link;

struct Chunk {
  ChunkHeader header;
  Bytes data;
  bool reads_payload = false;  // The connection does, from where it lies.
  // Keeps `data`, or what an offer names, in place.
  std::shared_ptr<void> held = nullptr;
  Gathering gathering = {};  // Instead of `data`.

  size_t size() const { return data.size() + gathering.size; }
};

// Cuts a message into chunks, for one pull. Host memory is cut as the connection asks for it. GPU
// memory is prepared a few pieces ahead, so that the GPU's copies overlap the connection's.
class Chunker final : public Recycled<Chunker> {
 public:
  // Called when the GPU starts to read the payload. The result is called when it has stopped.
  using OnPacking = std::function<std::function<void(const absl::Status&)>()>;

  Chunker(Link& link, const Payload& payload, PullTerms terms);

  const PullTerms& terms() const { return terms_; }
  uint64_t offset() const { return offset_; }
  bool done() const { return offset_ == payload_.size(); }
  bool made_offers() const { return made_offers_; }

  // Prepares GPU memory until `most` pieces are waiting, and returns how many are.
  absl::StatusOr<size_t> PrepareAhead(size_t most, const OnPacking& on_packing);
  // Nothing while it waits for the GPU or for `may_offer`. `scratch` is free until the connection
  // is.
  std::optional<Chunk> Next(const Connection& connection, bool may_offer, ByteBuffer& scratch);

 private:
  // GPU memory or a packed copy of it.
  struct Piece {
    GpuBuffer buffer;
    std::shared_ptr<MemoryRegion> pinned = nullptr;  // Set if it will be offered.
    bool ready = false;
  };

  absl::StatusOr<std::shared_ptr<Piece>> Prepare(Gpu& gpu, const OnPacking& on_packing);
  std::shared_ptr<Piece> InPlace(Gpu& gpu, MemoryRegistrar& registrar);
  absl::StatusOr<std::shared_ptr<Piece>> Stage(Gpu& gpu);
  MemoryRegistrar* gpu_pinner() const;
  std::optional<Chunk> NextOfHost(const Connection& connection, bool may_offer,
                                  ByteBuffer& scratch);
  std::optional<Chunk> NextOfPiece(const Connection& connection, bool may_offer,
                                   ByteBuffer& scratch);
  Chunk Offer(Bytes bytes, const MemoryRegion& pinned, std::shared_ptr<void> held,
              ByteBuffer& scratch);
  PayloadRegions& pins(MemoryRegistrar& registrar);

  Link& link_;
  const Payload& payload_;
  const PullTerms terms_;
  uint64_t offset_ = 0;
  uint64_t prepared_ = 0;  // Where the pieces end.
  std::list<std::shared_ptr<Piece>> pieces_;
  size_t sent_of_piece_ = 0;
  std::optional<PayloadRegions> pins_;
  bool host_pin_failed_ = false;
  bool made_offers_ = false;
};

}  // namespace tensorferry
