#include "runtime/weights/publish/snapshot.h"

#include <algorithm>
#include <map>

#include "base/ownership.h"
#include "base/status.h"
#include "base/text.h"
#include "devices/blocking_ops.h"
#include "devices/host/mapped_memory.h"
#include "tensor/cast.h"

namespace tensorferry {
namespace {

constexpr uint64_t kAlignment = 64;
constexpr uint64_t kElementsInPiece = 128 << 10;  // Of any dtype, they fit a GPU's staging buffer.

// Sizes stop at this, rather than wrap: a broadcast tensor can be of any size.
constexpr uint64_t kTooLarge = uint64_t{1} << 60;

absl::Status DoesNotFit(uint64_t size, std::string_view cause) {
  return Error(absl::StatusCode::kResourceExhausted, "its snapshot of ", FormatByteSize(size),
               " does not fit (", Absl(cause),
               "); lower `keep`, or publish the tensors where they lie with copy=False");
}

// The copies from one GPU.
struct Copies {
  std::vector<GpuCopy> list;
  std::map<std::tuple<Gpu*, DType, DType>, size_t> shared;  // By destination and cast.
};

// Tensors with the same cast and destination share a launch.
void AddCopy(const StridedBytes& source, const LocalShard& from, const LocalShard& to,
             Copies& copies) {
  const bool casts = from.spec.dtype != to.spec.dtype;
  const DType from_dtype = casts ? from.spec.dtype : DType::kUInt8;
  const DType to_dtype = casts ? to.spec.dtype : DType::kUInt8;
  // A copy engine crosses the bus as fast as a kernel, and leaves the multiprocessors free.
  const bool alone =
      !casts && to.gpu != from.gpu && source.axes().empty() && source.size() >= 1 << 20;
  size_t place = copies.list.size();
  if (!alone)
    place = copies.shared.try_emplace({to.gpu, from_dtype, to_dtype}, place).first->second;
  if (place == copies.list.size()) copies.list.push_back({{}, {}, from_dtype, to_dtype});
  copies.list[place].from.Append(source, {0, source.size()});
  copies.list[place].to.Append(to.bytes(), {0, to.extent.size()});
}

}  // namespace

absl::Status SnapshotMemory::Vacate(const WaitLimit& wait_limit) {
  contents.reset();
  while (has_contents != nullptr && *has_contents) {
    if (!wait_limit.Pause(std::chrono::microseconds(200)))
      return wait_limit.GaveUp("an earlier snapshot was still being compared");
  }
  return absl::OkStatus();
}

void SnapshotMemory::SetContents(std::shared_ptr<const std::vector<LocalShard>> shards) {
  contents = std::make_shared<SnapshotContents>();
  contents->shards = std::move(shards);
  contents->copies = copies;
  for (const Block& block : blocks) contents->memory.push_back(block.buffer.owner);
  has_contents = std::make_shared<std::atomic<bool>>(true);
  contents->on_end = Guard<ContentsTag>([flag = has_contents] { *flag = false; });
}

SnapshotWriter::SnapshotWriter(const std::vector<LocalShard>& shards,
                               const SnapshotOptions& options)
    : shards_(shards), options_(options), slots_(shards.size()) {
  for (size_t i = 0; i < shards.size(); ++i) {
    const LocalShard& shard = shards[i];
    if (shard.spec.tie != i) continue;
    Gpu* gpu = options.device.value_or(options.allow_staging ? nullptr : shard.gpu);
    auto block = std::ranges::find(blocks_, gpu, &SnapshotMemory::Block::gpu);
    if (block == blocks_.end()) block = blocks_.insert(block, {gpu, nullptr});
    if (gpu == nullptr && block->registrar == nullptr) block->registrar = shard.gpu;
    const uint64_t size =
        std::min(shard.spec.box.volume(), kTooLarge / 32) * SizeOf(DTypeOf(shard));
    const uint64_t padded = (size + kAlignment - 1) / kAlignment * kAlignment;
    slots_[i] = {static_cast<size_t>(block - blocks_.begin()), block->size};
    block->size = std::min(block->size + padded, kTooLarge);
    size_ = std::min(size_ + padded, kTooLarge);
  }
}

DType SnapshotWriter::DTypeOf(const LocalShard& shard) const {
  const DType own = shard.spec.dtype;
  return IsCommonFloat(own) ? options_.dtype.value_or(own) : own;
}

bool SnapshotWriter::Fits(const SnapshotMemory& memory) const {
  using Block = SnapshotMemory::Block;
  const auto serves = [](const Block& had, const Block& wanted) {
    return had.gpu == wanted.gpu && had.registrar == wanted.registrar && had.size >= wanted.size &&
           had.size / 2 <= wanted.size;
  };
  return std::ranges::equal(memory.blocks, blocks_, serves) &&
         std::ranges::all_of(memory.copies, [](const auto& copy) { return !!copy->Poll(); });
}

absl::StatusOr<std::shared_ptr<SnapshotMemory>> SnapshotWriter::Allocate() const {
  const auto allocate = [](const SnapshotMemory::Block& block) -> absl::StatusOr<GpuBuffer> {
    if (block.size == 0) return GpuBuffer();
    if (block.gpu != nullptr) return block.gpu->Allocate(block.size, Gpu::Place::kOnGpu);
    if (block.registrar != nullptr) return block.registrar->AllocateMappable(block.size);
    FERRY_ASSIGN_OR_RETURN(const MemoryOwner owner, AllocateMapped(block.size));
    return GpuBuffer{{static_cast<std::byte*>(owner.get()), block.size}, owner};
  };
  auto memory = std::make_shared<SnapshotMemory>(SnapshotMemory{blocks_, {}});
  for (SnapshotMemory::Block& block : memory->blocks) {
    absl::StatusOr<GpuBuffer> buffer = allocate(block);
    if (!buffer.ok()) return DoesNotFit(size_, Std(buffer.status().message()));
    block.buffer = *std::move(buffer);
  }
  return memory;
}

absl::Status SnapshotWriter::CopyFromHost(const LocalShard& from, const LocalShard& to,
                                          const WaitLimit& wait_limit) const {
  FERRY_ASSIGN_OR_RETURN(const StridedBytes source, StridedBytes::From(from.view, Access::kRead));
  FERRY_ASSIGN_OR_RETURN(const StridedBytes target, StridedBytes::From(to.view, Access::kWrite));
  const size_t element = SizeOf(to.view.dtype);
  const uint64_t total = from.spec.box.volume();
  GpuBuffer stage;
  if (to.gpu != nullptr) {
    FERRY_ASSIGN_OR_RETURN(stage,
                           to.gpu->AllocateStaging(std::min(total, kElementsInPiece) * element,
                                                   Gpu::Place::kPinnedHost));
  }
  const size_t source_element = SizeOf(from.view.dtype);
  const Stores stores =
      size_ > kMaxCachedSize && to.gpu == nullptr ? Stores::kStreaming : Stores::kCached;
  for (uint64_t first = 0, count = 0; first < total; first += count) {
    if (wait_limit.exhausted()) return wait_limit.GaveUp("the snapshot was still being taken");
    if (source.guard() != nullptr) FERRY_RETURN_IF_ERROR(source.guard()->Check());
    count =
        to.gpu == nullptr ? source.PreferredPieceAt(first * source_element) / source_element : 0;
    if (count == 0) count = std::min(kElementsInPiece, total - first);
    const ByteRange slice{first * element, count * element};
    std::byte* packed = to.gpu != nullptr ? stage.bytes.data() : target.base() + slice.offset;
    PackAndCast({source, from.view.dtype}, first, count, packed, to.view.dtype, stores);
    if (to.gpu == nullptr) continue;
    const auto copy = to.gpu->CopyIn({Layout({packed, slice.length}), {target, slice}});
    FERRY_RETURN_IF_ERROR(AwaitGpu(*copy, {}).status());
  }
  EndStreaming();
  return source.guard() != nullptr ? source.guard()->Check() : absl::OkStatus();
}

absl::StatusOr<std::vector<LocalShard>> SnapshotWriter::Write(
    const std::shared_ptr<SnapshotMemory>& memory, const GpuEvents& earlier_work,
    const WaitLimit& wait_limit) const {
  std::vector<LocalShard> copies = shards_;
  std::map<Gpu*, Copies> by_gpu;
  std::vector<size_t> on_host;
  for (size_t i = 0; i < shards_.size(); ++i) {
    const LocalShard& from = shards_[i];
    LocalShard& to = copies[i];
    const Slot& slot = slots_[from.spec.tie];
    const SnapshotMemory::Block& block = memory->blocks[slot.block];
    to.spec.dtype = to.spec.published_dtype = DTypeOf(from);
    to.view = TensorView(block.buffer.bytes.data() + slot.offset, to.spec.dtype, from.view.shape);
    to.extent = block.buffer.bytes.subspan(slot.offset, to.view.byte_size());
    to.gpu = block.gpu;
    if (from.spec.tie != i || to.extent.empty()) continue;
    if (from.gpu == nullptr) {
      on_host.push_back(i);
      continue;
    }
    FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, StridedBytes::From(from.view, Access::kRead));
    AddCopy(bytes, from, to, by_gpu[from.gpu]);
  }

  memory->copies.clear();
  for (const auto& [gpu, queued] : by_gpu) {
    // Another GPU's stream cannot take the copy, so this thread keeps the order instead.
    const bool on_stream = gpu->HasStream(options_.stream);
    if (!on_stream) FERRY_RETURN_IF_ERROR(AwaitEarlierWork(earlier_work, wait_limit));
    void* stream = on_stream ? options_.stream : nullptr;
    // The memory outlives the copy, even if the publication does not.
    FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<GpuEvent> copy,
                           gpu->CopyOnStream(queued.list, stream, memory));
    memory->copies.push_back(copy);
    if (!on_stream) FERRY_RETURN_IF_ERROR(AwaitEarlierWork({copy}, wait_limit));
  }
  // The stream may still be filling pinned host memory.
  if (!on_host.empty()) FERRY_RETURN_IF_ERROR(AwaitEarlierWork(earlier_work, wait_limit));
  for (size_t i : on_host) FERRY_RETURN_IF_ERROR(CopyFromHost(shards_[i], copies[i], wait_limit));
  return copies;
}

}  // namespace tensorferry
