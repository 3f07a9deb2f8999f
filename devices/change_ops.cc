#include "devices/change_ops.h"

#include "base/status.h"
#include "devices/blocking_ops.h"

namespace tensorferry {
namespace {

// Each launch holds staging buffers. So few fit those that are reserved, even on a full GPU.
constexpr size_t kMaxQueuedLaunches = 4;

}  // namespace

absl::StatusOr<std::optional<Changes>> FindChangesOn(Gpu* gpu, Bytes before, Bytes after,
                                                     size_t element_size, size_t max_count) {
  if (gpu == nullptr) return FindChanges(before, after, element_size, max_count);
  std::optional<Changes> found;
  FERRY_RETURN_IF_ERROR(
      AwaitGpu(*gpu->FindChanges(before, after, element_size, max_count, found), {}).status());
  return found;
}

bool ChangeBatch::Admit(const StridedBytes& tensor) {
  AwaitAllBut(kMaxQueuedLaunches - 1);
  if (tensor.guard() != nullptr) status_.Update(tensor.guard()->Check());
  return status_.ok();
}

void ChangeBatch::Apply(Gpu* gpu, const Changes& changes, const StridedBytes& tensor) {
  if (changes.count() == 0 || !Admit(tensor)) return;
  if (gpu == nullptr) return ApplyChanges(changes, tensor);
  const bool had_kernels = gpu->has_kernels();
  queued_.push_back(gpu->ApplyChanges(changes, {tensor, {0, tensor.size()}}));
  if (!had_kernels) AwaitAllBut(0);  // Later work could overtake work that waits for them to load.
}

void ChangeBatch::Checksum(Gpu* gpu, const StridedBytes& tensor, ByteRange range,
                           std::vector<uint64_t>& checksums) {
  if (!Admit(tensor)) return;
  if (gpu == nullptr) {
    checksums = BlockChecksums(tensor, range);
  } else {
    queued_.push_back(gpu->BlockChecksums({tensor, range}, checksums));
  }
}

void ChangeBatch::AwaitAllBut(size_t count) {
  for (; queued_.size() > count; queued_.pop_front())
    status_.Update(AwaitGpu(*queued_.front(), {}).status());
}

absl::Status ChangeBatch::Finish() {
  AwaitAllBut(0);
  return status_;
}

}  // namespace tensorferry
