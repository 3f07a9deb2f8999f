// Finds, applies and checks changes where the tensors lie. A null GPU is the host.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "devices/gpu.h"

namespace tensorferry {

// As FindChanges. It blocks.
absl::StatusOr<std::optional<Changes>> FindChangesOn(Gpu* gpu, Bytes before, Bytes after,
                                                     size_t element_size, size_t max_count);

// One thread's work on many tensors. The host's is done at once, and each GPU's is queued in order,
// so that the thread waits once and not for every tensor.
class ChangeBatch {
 public:
  ChangeBatch() = default;
  ~ChangeBatch() { Finish().IgnoreError(); }
  ChangeBatch(const ChangeBatch&) = delete;
  ChangeBatch& operator=(const ChangeBatch&) = delete;

  void Apply(Gpu* gpu, const Changes& changes, const StridedBytes& tensor);
  // As BlockChecksums, of a range that is not empty. `checksums` must stay until Finish.
  void Checksum(Gpu* gpu, const StridedBytes& tensor, ByteRange range,
                std::vector<uint64_t>& checksums);
  // Waits for the work, and returns the first error. No work begins after one.
  absl::Status Finish();

 private:
  // Whether the work may begin.
  bool Admit(const StridedBytes& tensor);
  void AwaitAllBut(size_t count);

  std::deque<std::shared_ptr<GpuEvent>> queued_;
  absl::Status status_;
};

}  // namespace tensorferry
