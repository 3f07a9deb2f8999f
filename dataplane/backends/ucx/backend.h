// UCX's transports, each in a context that has nothing else, so the path in use is never a guess.
#pragma once

#include <memory>

#include "absl/status/statusor.h"

#include "base/net/network.h"
#include "base/net/port_range.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/transport/connection.h"
#include "tensorferry/path.h"

namespace tensorferry {

absl::StatusOr<std::unique_ptr<TransportBackend>> MakeSharedMemoryFactory(ProgressEngine& engine);

struct RdmaGpus {
  std::string near;       // The PCI address of the one that the ports should be near, if any.
  Gpu* direct = nullptr;  // Any one, if GPUDirect is to be used.
};

absl::StatusOr<std::unique_ptr<TransportBackend>> MakeRdmaFactory(ProgressEngine& engine,
                                                                  const RdmaOptions& options,
                                                                  const RdmaGpus& gpus);

absl::StatusOr<std::unique_ptr<TransportBackend>> MakeTcpFactory(ProgressEngine& engine,
                                                                 const NetworkInterface& interface,
                                                                 const PortRange& ports = {});

}  // namespace tensorferry
