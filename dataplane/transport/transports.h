#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

#include "base/net/network.h"
#include "base/net/port_range.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/transport/connection.h"
#include "devices/device_manager.h"
#include "proto/link.pb.h"
#include "tensorferry/path.h"

namespace tensorferry {

// The transports that one worker can use, and why not the others.
class Transports {
 public:
  using Entry = absl::StatusOr<std::unique_ptr<TransportBackend>>;

  // Fails unless `wanted` is there, or for kAuto any. TCP uses `interface` alone, and one of
  // `ports`.
  static absl::StatusOr<Transports> Open(ProgressEngine& engine, Transport wanted,
                                         const NetworkInterface& interface,
                                         const RdmaOptions& rdma = {},
                                         const DeviceManager* devices = nullptr,
                                         const PortRange& ports = {});
  // For RDMA, in this process.
  static uint64_t CountRegisteredBytes();

  explicit Transports(std::map<Transport, Entry> entries) : entries_(std::move(entries)) {}

  // It must be one that Describe says is there.
  TransportBackend& at(Transport transport) const { return **entries_.at(transport); }
  absl::StatusOr<std::shared_ptr<void>> Register(MutableBytes range, Gpu* gpu) const;
  // Fills in what a peer must know to choose one.
  void Describe(v1::LinkHello& hello) const;
  bool idle() const;

 private:
  std::map<Transport, Entry> entries_;
  v1::GpuSupport gpu_;
};

// Names an interface among `all` that is faster than `used`, or is empty.
std::string RemarkOnInterface(const NetworkInterface& used,
                              const std::vector<NetworkInterface>& all);

}  // namespace tensorferry
