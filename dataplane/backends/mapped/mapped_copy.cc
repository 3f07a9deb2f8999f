#include "dataplane/backends/mapped/mapped_copy.h"

#include <algorithm>

namespace tensorferry {

MappedCopy::MappedCopy(MappedRuns source, const Payload& destination, uint64_t offset,
                       std::shared_ptr<MemoryGate> gate)
    : mappings_(std::move(source.mappings)), destination_(destination), gate_(std::move(gate)) {
  runs_.reserve(source.runs.size());
  uint64_t room = 0;
  for (Bytes run : source.runs) {
    while (!run.empty()) {
      if (room == 0) {
        pieces_.push_back({offset, 0, runs_.size(), 0});
        const uint64_t band = destination.PreferredPieceAt(offset);
        room = band > 0 ? band : kMappedPieceSize;
      }
      const size_t length = runs_.emplace_back(run.first(std::min(room, run.size()))).size();
      pieces_.back().size += length;
      ++pieces_.back().runs;
      run = run.subspan(length);
      offset += length;
      room -= length;
    }
  }
  unfinished_ = pieces_.size();
}

bool MappedCopy::CopyPiece() {
  const size_t next = next_.fetch_add(1, std::memory_order_relaxed);
  if (next >= pieces_.size()) return false;
  size_t ended = 1;
  if (const MemoryGate::Pass pass = gate_->Enter()) {
    Copy(pieces_[next]);
  } else {  // The rest is not wanted either.
    ended += pieces_.size() - std::min(pieces_.size(), next_.exchange(pieces_.size()));
  }
  unfinished_.fetch_sub(ended, std::memory_order_release);
  return true;
}

void MappedCopy::Copy(const Piece& piece) {
  if (const absl::Status memory = destination_.CheckMemory(piece.offset, piece.size);
      !memory.ok()) {
    const MutexLock lock(mutex_);
    return status_.Update(memory);
  }
  destination_.UnpackRuns(piece.offset, std::span(runs_).subspan(piece.first_run, piece.runs));
}

absl::Status MappedCopy::status() const {
  const MutexLock lock(mutex_);
  return status_;
}

}  // namespace tensorferry
