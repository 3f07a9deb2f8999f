// What a link needs from a transport. backend.h says how a connection is made.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"

#include "base/clock.h"
#include "dataplane/engine/engine_lock.h"
#include "dataplane/transport/bulk_carrier.h"
#include "dataplane/transport/remote_memory.h"
#include "dataplane/wire/payload.h"
#include "tensorferry/path.h"

namespace tensorferry {

// Where a piece of a pulled message belongs.
struct ChunkHeader {
  // As `granted`: the data is the start of a read grant that does not fit one chunk.
  static constexpr uint64_t kGrantContinues = UINT64_MAX;

  bool is_grant() const { return granted > 0 && granted != kGrantContinues; }

  uint32_t channel = 0;
  uint32_t attempt = 0;
  uint64_t sequence = 0;
  uint64_t offset = 0;
  // If not 0, the chunk is a read grant: its data says where the receiver may read this many bytes.
  uint64_t granted = 0;
};

// Host bytes of a payload that are not adjacent.
struct ScatteredBytes {
  const Payload* payload = nullptr;
  uint64_t offset = 0;
  size_t size = 0;
};

// A reliable, ordered connection to one peer. A Handshake owns it, and then a Link, which may
// replace it. All calls, in both directions, are made under the engine lock.
//
// It carries one send at a time. The link thus always chooses what goes next, so small frames
// overtake bulk data. Besides that send, a caller's memory is in use only under read grants, and by
// a BulkCarrier.
class Connection {
 public:
  // The bytes are valid only during the call. These must not call the connection.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void OnPacket(Bytes packet) REQUIRES_ENGINE = 0;
    virtual void OnChunk(const ChunkHeader& header, Bytes data) REQUIRES_ENGINE = 0;
    // The connection has stopped being busy. Called even after a failure or Close.
    virtual void OnSendDone() REQUIRES_ENGINE = 0;
    virtual void OnConnectionFailed(const absl::Status& status) REQUIRES_ENGINE = 0;
  };

  virtual ~Connection() = default;

  // The connection keeps the listener alive until it is closed and no longer busy.
  void set_listener(std::shared_ptr<Listener> listener) { listener_ = std::move(listener); }

  // The most bytes in one packet or chunk.
  virtual size_t max_send_size() const = 0;
  // Whether the last send's bytes are still in use. Sending must wait until they are not.
  virtual bool busy() const = 0;
  virtual void SendPacket(Bytes packet) REQUIRES_ENGINE = 0;
  virtual void SendChunk(const ChunkHeader& header, Bytes data) REQUIRES_ENGINE = 0;
  // Whether it can pack a chunk straight into its transport's memory, which saves a copy.
  virtual bool gathers() const { return false; }
  virtual void GatherChunk(const ChunkHeader& /*header*/, const ScatteredBytes& /*bytes*/)
      REQUIRES_ENGINE {}
  // Null unless this transport can read the peer's memory. Valid until Close.
  virtual RemoteReader* reader() { return nullptr; }
  // Null unless large messages travel apart from the packets. Valid until Close.
  virtual BulkCarrier* carrier() { return nullptr; }
  // Whether bytes have moved that lately, so that only a slow network keeps the peer from
  // answering.
  virtual bool HeardWithin(Nanos /*span*/) const REQUIRES_ENGINE { return false; }
  // Called at a steady pace. An error if some part of it has moved nothing for that many calls.
  virtual absl::Status CheckProgress(int /*calls*/) REQUIRES_ENGINE { return absl::OkStatus(); }
  // Whether a new connection of its back end might be better, as after a rail was left out.
  virtual bool degraded() const { return false; }
  // Adds what only the connection knows, and what has changed since it came up.
  virtual void Amend(Path& /*path*/) const REQUIRES_ENGINE {}

  // Ends the connection without the peer's help; call it once. It calls `released`, now or from a
  // later poll, when neither it nor any thread of its own touches users' memory any more. A send
  // with open read grants stays pending until then.
  virtual void Close(std::function<void()> released) REQUIRES_ENGINE = 0;

 protected:
  std::shared_ptr<Listener> listener_;
};

}  // namespace tensorferry
