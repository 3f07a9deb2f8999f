#pragma once

#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

// Reads the GPU memory of another process on this host, by mapping it and copying on the GPU. It
// has no state, so all links share it.
RemoteReader& GetCudaIpcReader();

}  // namespace tensorferry
