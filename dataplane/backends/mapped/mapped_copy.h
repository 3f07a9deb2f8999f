#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"

#include "base/mutex.h"
#include "base/ownership.h"
#include "dataplane/transport/memory_gate.h"
#include "dataplane/wire/payload.h"

namespace tensorferry {

// About 25 microseconds of copying, for which a poller holds the engine lock and a cancel may wait.
inline constexpr uint64_t kMappedPieceSize = 256 << 10;

// What a grant names, at this process's addresses.
struct MappedRuns {
  std::vector<Bytes> runs;
  std::vector<MemoryOwner> mappings;
};

// The copy of one grant's runs to a destination in host memory, cut into pieces that any threads
// may take.
class MappedCopy {
 public:
  // The runs go to `offset`. The destination is used only inside `gate`.
  MappedCopy(MappedRuns source, const Payload& destination, uint64_t offset,
             std::shared_ptr<MemoryGate> gate);

  size_t pieces() const { return pieces_.size(); }
  // Copies the next piece that nobody has taken. False if there was none.
  bool CopyPiece();
  // Whether no thread is still copying, or will be.
  bool finished() const { return unfinished_.load(std::memory_order_acquire) == 0; }
  // An error if the destination's memory had gone.
  absl::Status status() const;

 private:
  struct Piece {
    uint64_t offset;  // In the destination.
    uint64_t size;
    size_t first_run;
    size_t runs;
  };

  void Copy(const Piece& piece);

  const std::vector<MemoryOwner> mappings_;
  const Payload& destination_;
  const std::shared_ptr<MemoryGate> gate_;
  std::vector<Bytes> runs_;  // Cut where pieces end.
  std::vector<Piece> pieces_;
  std::atomic<size_t> next_ = 0;
  std::atomic<size_t> unfinished_ = 0;
  mutable Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
