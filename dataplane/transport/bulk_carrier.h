// Moving a pulled message's bytes beside its link's frames, in any order and on other threads. The
// receiver names its destination before it pulls, and the sender then hands over its memory.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"

#include "base/ownership.h"
#include "dataplane/engine/engine_lock.h"
#include "dataplane/wire/byte_buffer.h"
#include "dataplane/wire/payload.h"

namespace tensorferry {

// One pull of one message, among those in one direction on a link.
struct PullId {
  auto operator<=>(const PullId&) const = default;

  uint32_t channel = 0;
  uint32_t attempt = 0;
  uint64_t sequence = 0;
};

// Consecutive bytes of a message, in host memory.
struct BulkPiece {
  uint64_t offset = 0;  // In the message.
  uint64_t size = 0;
  // The message's payload, or if `is_copy`, one that has just these bytes and is reused once they
  // have arrived.
  const Payload* source = nullptr;
  bool is_copy = false;
  MemoryOwner memory = nullptr;  // Dropped once they have arrived.
};

// Host memory with bytes that belong in a destination's GPU memory.
struct StagedBytes {
  // An empty buffer for up to `most` bytes from `offset` on. Any thread may call it.
  static StagedBytes For(const Payload& destination, uint64_t offset, uint64_t most) {
    Gpu* gpu = destination.GpuAt(offset);
    const uint64_t size = destination.StretchAt(offset, std::min<uint64_t>(most, Gpu::kStageSize));
    // Arriving bytes cannot wait for the driver to allocate.
    if (std::optional<GpuBuffer> pinned = gpu->TakeIdleStaging(size, Gpu::Place::kPinnedHost))
      return {gpu, offset, *std::move(pinned), true};
    const auto pageable = std::make_shared<ByteBuffer>();
    return {gpu, offset, {pageable->Extend(size), pageable}, false};
  }

  Gpu* gpu = nullptr;
  uint64_t offset = 0;
  GpuBuffer buffer;
  bool pinned = false;
};

// The sending end of one pull. Its destructor calls Stop.
class BulkSend {
 public:
  // Each call comes from a poll of its own, and may destroy the BulkSend.
  class Listener {
   public:
    virtual ~Listener() = default;
    // Every piece so far has arrived.
    virtual void OnPiecesArrived() REQUIRES_ENGINE = 0;
    virtual void OnSourceFailed(const absl::Status& status) REQUIRES_ENGINE = 0;
    // The carrier has no connection. Send the whole message as chunks instead.
    virtual void OnCarrierUnavailable() REQUIRES_ENGINE = 0;
  };

  virtual ~BulkSend() = default;
  // In the order of their offsets.
  virtual void Add(BulkPiece piece) REQUIRES_ENGINE = 0;
  // Whether the kernel was lent the caller's pages. The receiver then waits for a confirmation that
  // they were held until all had arrived.
  virtual bool lent_pages() const = 0;
  // The receiver has it all, so Stop has nothing to take back from the kernel.
  virtual void NoteReceived() REQUIRES_ENGINE = 0;
  // Returns once no thread reads the pieces. True if the receiver may yet get the whole message.
  virtual bool Stop() REQUIRES_ENGINE = 0;
};

// The receiving end of one pull. Once it is destroyed, no thread writes the destination.
class BulkReceive {
 public:
  // Each call comes from a poll of its own, and may destroy the BulkReceive.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void OnStaged(StagedBytes bytes) REQUIRES_ENGINE = 0;
    // Every byte is in the destination, or has been given to OnStaged.
    virtual void OnWhole(bool needs_confirmation) REQUIRES_ENGINE = 0;
    virtual void OnDestinationFailed(const absl::Status& status) REQUIRES_ENGINE = 0;
  };

  virtual ~BulkReceive() = default;
  // Whether any of its bytes have come.
  virtual bool started() const = 0;
};

// A connection's way to move large messages. Used under the engine lock.
class BulkCarrier {
 public:
  // A message of up to this size is not worth it.
  static constexpr uint64_t kMaxUncarried = 32 << 10;

  virtual ~BulkCarrier() = default;
  // Null if the carrier has no connection. `to_gpu` asks it to keep each piece whole.
  virtual std::unique_ptr<BulkSend> Send(const PullId& id, uint64_t size, bool to_gpu,
                                         BulkSend::Listener& listener) REQUIRES_ENGINE = 0;
  virtual std::unique_ptr<BulkReceive> Receive(const PullId& id, const Payload& destination,
                                               BulkReceive::Listener& listener) REQUIRES_ENGINE = 0;
};

}  // namespace tensorferry
