#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "dataplane/wire/byte_buffer.h"
#include "devices/gpu.h"

namespace tensorferry {

// The key of a read grant over CUDA IPC. It says where all the bytes lie, however scattered, so
// that the reader needs only one copy or launch.
struct CudaIpcGrant {
  void AppendTo(ByteBuffer& out) const;
  // Nothing if it is malformed.
  static std::optional<CudaIpcGrant> Parse(Bytes description);
  // The layout in the reader's addresses. `imports` has one for each export. Nothing if a tensor
  // leaves the exported memory, or its imports do not adjoin.
  std::optional<Layout> Relocate(ByteRange range, const std::vector<GpuImport>& imports) const;

  uint64_t unmaps = 0;             // How many kUnmap frames its sender had written before it.
  std::vector<GpuExport> exports;  // In order of address.
  Layout layout;
};

}  // namespace tensorferry
