#include "dataplane/transfer/cuda_ipc_grant.h"

#include <algorithm>

#include "dataplane/wire/frame.h"

namespace tensorferry {

void CudaIpcGrant::AppendTo(ByteBuffer& out) const {
  const std::array<uint64_t, 2> header = {unmaps, exports.size()};
  out.Append(std::as_bytes(std::span(header)));
  out.Append(std::as_bytes(std::span(exports)));
  layout.Encode(out.Extend(layout.encoded_size()).data());
}

std::optional<CudaIpcGrant> CudaIpcGrant::Parse(Bytes description) {
  FrameReader fields(description);
  CudaIpcGrant grant;
  grant.unmaps = fields.Get<uint64_t>();
  for (auto count = fields.Get<uint64_t>(); count > 0 && fields.ok(); --count) {
    grant.exports.push_back(fields.Get<GpuExport>());
  }
  std::optional<Layout> layout = Layout::Decode(fields.rest());
  if (!fields.ok() || !layout || !std::ranges::is_sorted(grant.exports, {}, &GpuExport::start)) {
    return std::nullopt;
  }
  grant.layout = *std::move(layout);
  return grant;
}

std::optional<Layout> CudaIpcGrant::Relocate(ByteRange range,
                                             const std::vector<GpuImport>& imports) const {
  Layout window = layout.Window(range);
  const std::optional<std::vector<MutableBytes>> extents = window.Extents();
  if (!extents) return std::nullopt;
  for (size_t part = 0; part < extents->size(); ++part) {
    auto next = reinterpret_cast<uint64_t>((*extents)[part].data());
    const uint64_t end = next + (*extents)[part].size();
    const size_t first =
        std::ranges::upper_bound(exports, next, {}, &GpuExport::start) - exports.begin() - 1;
    for (size_t i = first; next < end; ++i) {
      if (i >= exports.size() || next - exports[i].start >= exports[i].size ||
          imports[i].distance != imports[first].distance) {
        return std::nullopt;
      }
      next = exports[i].start + exports[i].size;
    }
    window.Move(part, imports[first].distance);
  }
  return window;
}

}  // namespace tensorferry
