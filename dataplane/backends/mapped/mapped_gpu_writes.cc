#include "dataplane/backends/mapped/mapped_gpu_writes.h"

#include <algorithm>

#include "dataplane/link/link.h"

namespace tensorferry {

void MappedGpuWrites::Add(MappedRuns source, DestinationWriter& writer, uint64_t offset,
                          GrantHold grant) {
  writes_.push_back(
      {std::move(source), writer.shared_from_this(), writer.gate(), std::move(grant), offset});
  Schedule();
}

void MappedGpuWrites::Schedule() {
  if (writes_.empty() || std::exchange(scheduled_, true)) return;
  const auto step = [this, link = link_.shared_from_this()]() REQUIRES_ENGINE {
    scheduled_ = false;
    if (MayContinue() && !writes_.empty() && WritePiece(writes_.front())) writes_.pop_front();
    Schedule();
  };
  if (!link_.is_backlogged()) return link_.engine().NextRound(step);
  link_.engine().Watch([this, step]() REQUIRES_ENGINE { return MayContinue() && (step(), true); });
}

// A cancelled send waits for its grants, so they must not wait for the GPU.
bool MappedGpuWrites::MayContinue() {
  std::erase_if(writes_, [](const Write& write) { return write.gate->closed(); });
  return writes_.empty() || !link_.is_backlogged();
}

bool MappedGpuWrites::WritePiece(Write& write) {
  DestinationWriter& writer = *write.writer;
  std::vector<Bytes>& runs = write.source.runs;
  for (uint64_t room = kMappedPieceSize; room > 0 && write.next_run < runs.size();) {
    Bytes& run = runs[write.next_run];
    const Bytes part = run.first(std::min(room, run.size()));
    if (const absl::Status memory = writer.destination().CheckMemory(write.offset, part.size());
        !memory.ok()) {
      return writer.NoteOutcome(memory), true;
    }
    writer.Write(write.offset, part);
    write.offset += part.size();
    room -= part.size();
    run = run.subspan(part.size());
    if (run.empty()) ++write.next_run;
  }
  if (write.next_run < runs.size()) return false;
  writer.FlushStaging();
  return true;
}

}  // namespace tensorferry
