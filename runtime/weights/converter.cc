#include "runtime/weights/converter.h"

#include <array>

#include "base/status.h"
#include "devices/blocking_ops.h"

namespace tensorferry {
namespace {

constexpr size_t kFitsInCache = 32 << 10;

}  // namespace

absl::Status Convert(const std::byte* from, const Target& target, const Box& box) {
  const DType from_dtype = target.published_dtype;
  const DType to_dtype = target.shard.spec.dtype;
  Gpu* gpu = target.shard.gpu;
  FERRY_ASSIGN_OR_RETURN(const StridedBytes to, target.shard.BytesOf(box));
  alignas(double) std::array<std::byte, kFitsInCache> scratch;  // NOLINT(*-member-init)
  GpuBuffer buffer{scratch, nullptr};
  if (gpu != nullptr) {
    FERRY_ASSIGN_OR_RETURN(buffer,
                           gpu->AllocateStaging(std::min<uint64_t>(to.size(), Gpu::kStageSize),
                                                Gpu::Place::kPinnedHost));
  }
  for (uint64_t offset = 0; offset < to.size(); offset += buffer.bytes.size()) {
    if (to.guard() != nullptr) FERRY_RETURN_IF_ERROR(to.guard()->Check());
    const Slice slice{&to, offset, std::min<uint64_t>(buffer.bytes.size(), to.size() - offset)};
    const size_t count = slice.length / SizeOf(to_dtype);
    ComputeOnHost(CastOf(from_dtype, from, to_dtype, buffer.bytes.data(), count));
    from += count * SizeOf(from_dtype);
    if (gpu == nullptr) {
      to.Unpack(offset, buffer.bytes.first(slice.length));
      continue;
    }
    FERRY_ASSIGN_OR_RETURN(const auto copy, gpu->Unpack(buffer.bytes.data(), {&slice, 1}));
    FERRY_RETURN_IF_ERROR(AwaitGpu(*copy, {}).status());
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
