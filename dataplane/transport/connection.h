// What a link needs from a transport.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

#include "dataplane/transport/remote_memory.h"
#include "dataplane/wire/payload.h"
#include "tensor/strided.h"

namespace tensorferry {

// Where a piece of a pulled message belongs.
struct ChunkHeader {
  uint32_t channel = 0;
  uint32_t attempt = 0;
  uint64_t sequence = 0;
  uint64_t offset = 0;
  // If not 0, the chunk is an offer: its data says where to fetch this many bytes.
  uint64_t offered = 0;
};

// Host bytes of a payload that are not adjacent.
struct Gathering {
  const Payload* payload = nullptr;
  uint64_t offset = 0;
  size_t size = 0;
};

// A reliable, ordered connection to one peer. Used under the engine's lock.
//
// It carries one send at a time. The link thus always chooses what goes next, so small frames
// overtake bulk data, and at most one chunk of a caller's memory is ever in a transport's hands.
class Connection {
 public:
  // The bytes are valid only during the call. These must not call the connection.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void OnPacket(Bytes packet) = 0;
    virtual void OnChunk(const ChunkHeader& header, Bytes data) = 0;
    // The connection has stopped being busy. Called even after a failure or Close.
    virtual void OnSendDone() = 0;
    virtual void OnConnectionFailed(const absl::Status& status) = 0;
  };

  virtual ~Connection() = default;

  // The connection keeps the listener alive until it is closed and no longer busy.
  void set_listener(std::shared_ptr<Listener> listener) { listener_ = std::move(listener); }

  // The most bytes in one packet or chunk.
  virtual size_t max_send_size() const = 0;
  // Whether the last send's bytes are still in use. Sending must wait until they are not.
  virtual bool busy() const = 0;
  virtual void SendPacket(Bytes packet) = 0;
  virtual void SendChunk(const ChunkHeader& header, Bytes data) = 0;
  // Whether it can pack a chunk straight into its transport's memory, which saves a copy.
  virtual bool gathers() const { return false; }
  virtual void GatherChunk(const ChunkHeader& /*header*/, const Gathering& /*bytes*/) {}
  // Null unless this end can read the other's memory.
  virtual RemoteReader* fetcher() { return nullptr; }
  // Ends the connection without the peer's help. Repeatable.
  virtual void Close() = 0;

 protected:
  std::shared_ptr<Listener> listener_;
};

struct ConnectionAddress {
  std::string ucx_address;
  uint64_t token = 0;
};

// A connection to another process, which receives from the start but sends only once connected.
class RemoteConnection : public Connection {
 public:
  virtual ConnectionAddress address() const = 0;
  virtual absl::Status Connect(const ConnectionAddress& peer) = 0;
};

struct OpenedConnection {
  std::shared_ptr<RemoteConnection> connection;
  // For the path report.
  std::string interface = {};
  std::string remark = {};
};

// One transport of one worker. Used under the engine's lock.
class TransportBackend {
 public:
  virtual ~TransportBackend() = default;
  virtual absl::StatusOr<OpenedConnection> Open() = 0;
  // Needs no lock. Keeps the range ready for transfers while the result lives.
  virtual absl::StatusOr<std::shared_ptr<void>> Register(MutableBytes /*range*/, Gpu* /*gpu*/) {
    return nullptr;
  }
  // Both ends must agree on it.
  virtual size_t segment_size() const = 0;
  // Whether every connection has finished closing.
  virtual bool idle() const = 0;
};

}  // namespace tensorferry
