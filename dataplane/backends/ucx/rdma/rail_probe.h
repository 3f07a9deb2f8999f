#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "dataplane/backends/ucx/rdma/link_ports.h"
#include "dataplane/backends/ucx/rdma/rail_connection.h"
#include "proto/link.pb.h"

namespace tensorferry {

// This end of a planned rail.
struct RailEnd {
  Rail ports;
  std::shared_ptr<PortContext> port = nullptr;
  std::shared_ptr<RailConnection> connection = nullptr;  // Null if it did not open, or is closed.
  absl::Status failure = {};
};

// Finds out which rails of a new connection work. On each, the two ends greet each other and read
// each other's memory. The end that dialled then names the rails to use, on the first of them. An
// RdmaConnection owns it. Used under the engine lock.
class RailProbe {
 public:
  // Gets the indices of those rails, in order. It is called once, and must not call any rail.
  using Done = std::function<void(const absl::StatusOr<std::vector<uint16_t>>&)>;

  // Once a rail works, the others have `grace` more.
  RailProbe(ProgressEngine& engine, const LinkPorts& ports, std::vector<RailEnd>& rails,
            Nanos grace, Done done);

  v1::RdmaAddress address() const;
  void Start(v1::RdmaAddress theirs) REQUIRES_ENGINE;
  void Stop() REQUIRES_ENGINE;
  bool HasRead(size_t rail) const { return progress_[rail].has_read; }

  // As Connection::Listener.
  void OnPacket(size_t rail, Bytes packet) REQUIRES_ENGINE;
  void OnSendDone() REQUIRES_ENGINE;
  void OnRailFailed(size_t rail, const absl::Status& status) REQUIRES_ENGINE;

 private:
  struct Progress {
    bool greeted = false;
    int heard = 0;
    bool reading = false;
    std::weak_ptr<const void> read;  // Expires when the read ends.
    bool has_read = false;           // At the end that answered: and has said so.
  };

  void Advance() REQUIRES_ENGINE;
  void AdvanceRail(size_t rail) REQUIRES_ENGINE;
  bool Works(size_t rail) const;
  void Choose() REQUIRES_ENGINE;
  void OnChoice(size_t rail, Bytes packet) REQUIRES_ENGINE;
  void Finish(const absl::StatusOr<std::vector<uint16_t>>& outcome) REQUIRES_ENGINE;

  const LinkPorts& ports_;
  std::vector<RailEnd>& rails_;
  const Nanos grace_;
  Done done_;  // Null once it is over.
  v1::RdmaAddress theirs_;
  std::vector<Progress> progress_;
  Instant choose_at_ = kNever;
  std::vector<uint16_t> chosen_;  // A rail reads it while it sends it.
  // Shared with the reads, which may end after this has.
  const std::shared_ptr<RailProbe*> self_ = std::make_shared<RailProbe*>(this);
  ProgressEngine::Timer timer_;
};

}  // namespace tensorferry
