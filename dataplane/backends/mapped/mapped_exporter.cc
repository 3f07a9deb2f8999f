#include "dataplane/backends/mapped/mapped_exporter.h"

#include <algorithm>

#include "dataplane/link/link.h"
#include "dataplane/transfer/run_grant.h"
#include "devices/host/mapped_memory.h"

namespace tensorferry {
namespace {

// The peer starts on one grant while the next is made, so each is short enough for one chunk.
constexpr uint64_t kMaxMappedGrantSize = 64 << 20;
constexpr size_t kMaxMappedRuns = 2048;
// The reader holds these while its GPU is busy, and takes them in order. So few are outstanding,
// and they leave most of the link's grants to others.
constexpr uint64_t kMaxGrantToGpu = 8 << 20;
constexpr uint64_t kLeastCountedToGpu = 512 << 10;
// Listing shorter runs would cost as much as packing them.
constexpr uint64_t kMinMappedRun = 512;
// Whoever frees a block knows no links, and may not take their lock.
constexpr Nanos kUnmapInterval = std::chrono::milliseconds(100);

}  // namespace

MappedExporter::MappedExporter(Link& link)
    : link_(link), timer_(link.engine(), [this]() REQUIRES_ENGINE { UnmapFreed(); }) {}

uint64_t MappedExporter::GrantableAt(const Payload& payload, uint64_t offset, bool to_gpu) {
  std::optional<MappedBlock> block;
  const auto is_mapped = [&](const StridedBytes& tensor, Bytes extent) {
    const bool is_one_run = tensor.axes().empty() && tensor.size() == extent.size();
    if (!is_one_run && tensor.run_size() < kMinMappedRun) return false;
    if (!block || !block->Holds(extent)) block = FindMapped(extent.data());
    return block && block->Holds(extent);
  };
  const uint64_t size =
      payload.StretchWhile(offset, to_gpu ? kMaxGrantToGpu : kMaxMappedGrantSize, is_mapped);
  return size >= kMinMappedSize ? size : 0;
}

uint64_t MappedExporter::Grant(const Payload& payload, ByteRange range, ByteBuffer& out) {
  const std::vector<MutableBytes> runs = payload.RunsIn(range, /*shortest=*/1, kMaxMappedRuns);
  RunGrant grant;
  grant.runs.reserve(runs.size());
  std::vector<MappedBlock> blocks;
  uint64_t size = 0;
  size_t place = 0;
  for (const Bytes run : runs) {
    if (blocks.empty() || !blocks[place].Holds(run)) {
      const std::optional<MappedBlock> block = FindMapped(run.data());
      if (!block) break;
      place = std::ranges::find(blocks, block->start, &MappedBlock::start) - blocks.begin();
      if (place == blocks.size()) blocks.push_back(*block);
    }
    grant.runs.push_back({static_cast<uint64_t>(run.data() - blocks[place].start),
                          static_cast<uint32_t>(run.size()), static_cast<uint32_t>(place)});
    size += run.size();
  }
  const size_t known = exported_.size();
  for (const MappedBlock& block : blocks) {
    grant.keys.emplace_back(reinterpret_cast<const char*>(&block.key), sizeof(block.key));
    exported_.emplace(block.key.id, block.start);
  }
  // A sender that allocates anew for each message must not leave the peer holding many blocks.
  if (exported_.size() > known) timer_.Set(Now());
  grant.AppendTo(out);
  return size;
}

bool MappedExporter::may_grant_to_gpu() const { return link_.may_send_staged_piece(); }

MemoryOwner MappedExporter::CountGrantToGpu(uint64_t size) {
  return link_.CountStagedPiece({.size = std::max(size, kLeastCountedToGpu)});
}

void MappedExporter::UnmapFreed() {
  std::vector<uint64_t> freed;
  std::erase_if(exported_, [&](const auto& exported) {
    const std::optional<MappedBlock> block = FindMapped(exported.second);
    if (block && block->key.id == exported.first) return false;
    freed.push_back(exported.first);
    return true;
  });
  if (!exported_.empty()) timer_.Set(Now() + kUnmapInterval);
  if (freed.empty() || link_.failed()) return;
  FrameWriter frame = link_.Write(FrameType::kFreed, 0);
  for (const uint64_t id : freed) frame.Put(id);
}

void MappedExporter::Close() {
  timer_.Cancel();
  exported_.clear();
}

}  // namespace tensorferry
