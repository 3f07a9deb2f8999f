#pragma once

#include <memory>
#include <string>
#include <vector>

#include "dataplane/backends/ucx/rdma/rail_probe.h"
#include "dataplane/backends/ucx/rdma/striped_reader.h"

namespace tensorferry {

// A connection over several rails. Packets and chunks take the first, and reads of the peer's
// memory share them. It is busy until it knows which rails work, and fails when one of those does.
// Used under the engine lock.
class RdmaConnection : public RemoteConnection,
                       public std::enable_shared_from_this<RdmaConnection> {
 public:
  struct Setup {
    LinkPorts ports;
    std::vector<RailEnd> rails;
    RailRegistrar::Setup registrar;
    Nanos grace;  // As RailProbe's.
    std::string peer;
    bool lacks_port = false;  // At either end, as in RdmaOffer.
  };

  static std::shared_ptr<RdmaConnection> Open(ProgressEngine& engine, Setup setup) REQUIRES_ENGINE;
  RdmaConnection(ProgressEngine& engine, Setup setup);

  std::string address() const override { return probe_.address().SerializeAsString(); }
  absl::Status Connect(std::string_view peer_address) override REQUIRES_ENGINE;

  size_t max_send_size() const override { return first_->max_send_size(); }
  bool busy() const override { return first_ == nullptr || first_->busy(); }
  void SendPacket(Bytes packet) override REQUIRES_ENGINE { first_->SendPacket(packet); }
  void SendChunk(const ChunkHeader& header, Bytes data) override REQUIRES_ENGINE {
    first_->SendChunk(header, data);
  }
  bool gathers() const override { return true; }
  void GatherChunk(const ChunkHeader& header, const ScatteredBytes& bytes) override
      REQUIRES_ENGINE {
    first_->GatherChunk(header, bytes);
  }
  RemoteReader* reader() override { return &reader_; }
  bool HeardWithin(Nanos span) const override REQUIRES_ENGINE;
  absl::Status CheckProgress(int calls) override REQUIRES_ENGINE;
  bool degraded() const override {
    return lacks_port_ || !unused_.empty() || reader_.met_other_gpu();
  }
  void Amend(Path& path) const override REQUIRES_ENGINE;
  void Close(std::function<void()> released) override REQUIRES_ENGINE;

 private:
  class RailListener;

  void OnProbed(const absl::StatusOr<std::vector<uint16_t>>& chosen) REQUIRES_ENGINE;
  // Names the ports that should have had a rail among `used`.
  void NoteUnused(const std::vector<RailEnd>& used);
  std::string NameOf(const RailEnd& rail) const;
  void CloseRail(RailEnd& rail) REQUIRES_ENGINE;

  ProgressEngine& engine_;
  const LinkPorts ports_;
  const std::string peer_;
  const bool lacks_port_;
  std::vector<RailEnd> rails_;  // All that were planned.
  RailProbe probe_;
  StripedReader reader_;
  std::shared_ptr<RailConnection> first_;  // Null until the probe is over.
  std::string interface_;
  std::string unused_;
  // Each rail that is closing has a share.
  std::shared_ptr<Guard<struct RailsClosedTag>> closed_ = std::make_shared<Guard<RailsClosedTag>>();
};

}  // namespace tensorferry
