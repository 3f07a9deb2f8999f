#pragma once

#include "dataplane/transport/connection.h"

namespace tensorferry {

// A worker's connection to itself. A chunk is copied straight from the source to the destination.
class LocalConnection : public Connection {
 public:
  size_t max_send_size() const override { return size_t{1} << 20; }
  bool busy() const override { return false; }
  void SendPacket(Bytes packet) override REQUIRES_ENGINE { listener_->OnPacket(packet); }
  void SendChunk(const ChunkHeader& header, Bytes data) override REQUIRES_ENGINE {
    listener_->OnChunk(header, data);
  }
  void Close(std::function<void()> released) override REQUIRES_ENGINE {
    listener_.reset();
    released();
  }
};

}  // namespace tensorferry
