#include "dataplane/wire/payload.h"

#include <algorithm>

#include "base/status.h"
#include "tensor/cache_hints.h"
#include "tensor/casting_destination.h"

namespace tensorferry {
namespace {

// Bounds the search for the end of a run, which is repeated for each chunk.
constexpr size_t kMaxBlocksInRun = 2048;

}  // namespace

uint64_t Payload::Part::size() const { return bytes.size() * (index ? index->size() : 1); }

bool Payload::Part::blocks_adjoin() const {
  return index && bytes.axes().empty() && block_stride == static_cast<int64_t>(bytes.size());
}

uint64_t Payload::Part::typical_run() const {
  return blocks_adjoin() ? size() / index->stretches() : bytes.run_size();
}

MutableBytes Payload::Part::Extent() const {
  const MutableBytes first = bytes.Extent();
  const int64_t a = index ? index->lowest() * block_stride : 0;
  const int64_t b = index ? index->highest() * block_stride : 0;
  return {first.data() + std::min(a, b), first.size() + std::abs(a - b)};
}

Slice Payload::Part::SliceAt(uint64_t offset, uint64_t most) const {
  if (!index) return {&bytes, offset, std::min(most, bytes.size() - offset)};
  const uint64_t within = offset % bytes.size();
  return {&bytes, within, std::min(most, bytes.size() - within),
          index->numbers()[offset / bytes.size()] * block_stride};
}

// They need none of RunAt's searching and dividing.
uint64_t Payload::Part::AppendWholeBlocks(uint64_t payload_offset, size_t most,
                                          std::vector<MutableBytes>& runs) const {
  const uint64_t block = bytes.size();
  std::span<const int64_t> numbers = index->numbers();
  numbers = numbers.subspan((payload_offset - start) / block);
  numbers = numbers.first(std::min(most, numbers.size()));
  const size_t before = runs.size();
  runs.resize(before + numbers.size());
  MutableBytes* next = runs.data() + before;
  std::byte* const base = bytes.base();
  const int64_t stride = block_stride;
  const std::byte* run_end = nullptr;
  for (const int64_t number : numbers) {
    std::byte* const first = base + number * stride;
    if (first == run_end) {
      next[-1] = {next[-1].data(), next[-1].size() + block};
    } else {
      *next++ = {first, block};
    }
    run_end = first + block;
  }
  runs.resize(next - runs.data());
  return numbers.size() * block;
}

void Payload::Part::PrefetchBlockAfter(uint64_t payload_offset) const {
  if (!index) return;
  const size_t next = (payload_offset - start + kPrefetchDistance) / bytes.size() + 1;
  if (next >= index->size()) return;
  Prefetch({bytes.base() + index->numbers()[next] * block_stride, bytes.run_size()});
}

void Payload::AppendBlocks(StridedBytes first, int64_t stride,
                           std::shared_ptr<const BlockIndex> index, Gpu* gpu) {
  Part part{size_, std::move(first), gpu, std::move(index), stride};
  if (part.size() == 0) return;
  size_ += part.size();
  guarded_ |= part.bytes.guard() != nullptr;
  parts_.push_back(std::move(part));
  if (any_gpu_ == nullptr) any_gpu_ = gpu;
}

void Payload::AppendCast(std::shared_ptr<CastingDestination> cast) {
  if (cast->staging().empty()) return;
  Append(StridedBytes(cast->staging()));
  guarded_ |= cast->target().guard() != nullptr;
  parts_.back().cast = std::move(cast);
}

std::vector<MutableBytes> Payload::HostExtents() const {
  std::vector<MutableBytes> extents;
  extents.reserve(parts_.size());
  for (const Part& part : parts_) {
    if (part.gpu == nullptr) extents.push_back(part.Extent());
  }
  return extents;
}

bool Payload::HasHostRunsShorterThan(uint64_t length) const {
  return std::any_of(parts_.begin(), parts_.end(), [length](const Part& part) {
    return part.gpu == nullptr && part.size() >= length && part.typical_run() < length;
  });
}

const Payload::Part* Payload::PartAt(uint64_t offset) const {
  return std::upper_bound(parts_.begin(), parts_.end(), offset,
                          [](uint64_t wanted, const Part& part) { return wanted < part.start; }) -
         1;
}

uint64_t Payload::StretchAt(uint64_t offset, uint64_t most, uint64_t long_run) const {
  most = std::min(most, size_ - offset);
  if (any_gpu_ == nullptr && long_run == UINT64_MAX) return most;
  const Part* first = PartAt(offset);
  for (const Part* next = first + 1; next != parts_.end() && next->start < offset + most; ++next) {
    if (next->gpu != first->gpu || next->typical_run() >= long_run) return next->start - offset;
  }
  return most;
}

uint64_t Payload::StretchWhile(
    uint64_t offset, uint64_t most,
    absl::FunctionRef<bool(const StridedBytes&, MutableBytes)> accept) const {
  most = std::min(most, size_ - offset);
  const Part* first = PartAt(offset);
  for (const Part* next = first; next != parts_.end() && next->start < offset + most; ++next) {
    if (next->gpu != first->gpu || !accept(next->bytes, next->Extent())) {
      return std::max(next->start, offset) - offset;
    }
  }
  return most;
}

Layout Payload::LayoutOf(std::span<const ByteRange> ranges) const {
  Layout layout;
  for (auto [offset, left] : ranges) {
    for (const Part* part = left > 0 ? PartAt(offset) : nullptr; left > 0; ++part) {
      const uint64_t length = std::min(left, part->start + part->size() - offset);
      layout.Append(part->bytes, {offset - part->start, length}, part->index.get(),
                    part->block_stride);
      offset += length;
      left -= length;
    }
  }
  return layout;
}

MutableBytes Payload::RunAt(uint64_t offset) const {
  if (offset == size_) return {};
  const Part& part = *PartAt(offset);
  const Slice slice = part.SliceAt(offset - part.start, UINT64_MAX);
  const MutableBytes unshifted = part.bytes.RunAt(slice.offset);
  const MutableBytes run(unshifted.data() + slice.shift, unshifted.size());
  if (!part.blocks_adjoin()) return run;
  const uint64_t block = part.bytes.size();
  const size_t blocks = part.index->StretchAt((offset - part.start) / block, kMaxBlocksInRun);
  return {run.data(), run.size() + (blocks - 1) * block};
}

std::vector<MutableBytes> Payload::RunsIn(ByteRange range, uint64_t shortest,
                                          size_t max_runs) const {
  std::vector<MutableBytes> runs;
  uint64_t offset = range.offset;
  const uint64_t end = offset + StretchAt(offset, range.length);
  while (offset < end && runs.size() < max_runs) {
    const MutableBytes run = RunAt(offset);
    if (run.size() < shortest && !runs.empty()) break;
    offset += runs.emplace_back(run.first(std::min<uint64_t>(run.size(), end - offset))).size();
    if (offset == end) break;
    const Part& part = *PartAt(offset);
    if (!part.index || !part.bytes.axes().empty() || part.bytes.size() < shortest) continue;
    const uint64_t blocks = std::min((end - offset) / part.bytes.size(), max_runs - runs.size());
    offset += part.AppendWholeBlocks(offset, blocks, runs);
  }
  return runs;
}

// Calls visit(slice, bytes done so far, its part).
template <typename Visit>
void Payload::ForEachSlice(uint64_t offset, uint64_t length, Visit visit) const {
  if (length == 0) return;
  const Part* part = PartAt(offset);
  for (uint64_t done = 0; done < length;) {
    if (offset + done == part->start + part->size()) ++part;
    const Slice slice = part->SliceAt(offset + done - part->start, length - done);
    visit(slice, done, *part);
    done += slice.length;
  }
}

std::vector<Slice> Payload::SlicesAt(uint64_t offset, uint64_t length) const {
  std::vector<Slice> slices;
  ForEachSlice(offset, length,
               [&](const Slice& slice, uint64_t, const Part&) { slices.push_back(slice); });
  return slices;
}

Payload Payload::Range(ByteRange range) const {
  Payload cut;
  ForEachSlice(range.offset, range.length, [&](const Slice& slice, uint64_t, const Part& part) {
    for (StridedBytes& piece : part.bytes.Range(slice.offset, slice.length))
      cut.Append(std::move(piece), part.gpu);
  });
  cut.earlier_work = earlier_work;
  return cut;
}

absl::Status Payload::CheckGuards(uint64_t offset, uint64_t length) const {
  for (const Part* part = PartAt(offset); part != parts_.end() && part->start < offset + length;
       ++part) {
    const internal::MemoryGuard* guard = (part->cast ? part->cast->target() : part->bytes).guard();
    if (guard != nullptr) FERRY_RETURN_IF_ERROR(guard->Check());
  }
  return absl::OkStatus();
}

bool Payload::AreSameMemory(const TiedRanges& ranges) const {
  return std::ranges::equal(
      SlicesAt(ranges.first, ranges.length), SlicesAt(ranges.other, ranges.length),
      [](const Slice& a, const Slice& b) {
        return a.tensor->IsSameMemory(*b.tensor) &&
               std::tie(a.offset, a.length, a.shift) == std::tie(b.offset, b.length, b.shift);
      });
}

void Payload::AddTie(TiedRanges ranges, absl::Status error) {
  ties_.emplace_back(ranges, std::move(error));
}

absl::Status Payload::CheckAsDestination(std::span<const std::string_view> names) {
  std::vector<Destination> destinations;
  destinations.reserve(parts_.size());
  for (const Part& part : parts_) {
    destinations.push_back(
        {names[destinations.size()], &part.bytes, part.index.get(), part.block_stride});
  }
  FERRY_ASSIGN_OR_RETURN(const std::vector<Tie> ties, CheckDestinations(destinations));
  for (const auto& [first, other] : ties) {
    AddTie({parts_[first].start, parts_[other].start, parts_[first].size()},
           TieError(names[first], names[other]));
  }
  return absl::OkStatus();
}

absl::Status Payload::CheckTiesAndMemory(Bytes message) const {
  for (const auto& [tied, error] : ties_) {
    if (!std::ranges::equal(message.subspan(tied.first, tied.length),
                            message.subspan(tied.other, tied.length))) {
      return error;
    }
  }
  return CheckMemory(0, size_);
}

void Payload::Pack(uint64_t offset, MutableBytes to) const {
  ForEachSlice(offset, to.size(), [=](const Slice& slice, uint64_t done, const Part& part) {
    part.PrefetchBlockAfter(offset + done);
    slice.tensor->Pack(slice.offset, to.subspan(done, slice.length), slice.shift);
  });
}

void Payload::UnpackRuns(uint64_t offset, std::span<const Bytes> runs) const {
  const Stores stores =
      std::max(whole_size_, size_) > kMaxCachedSize ? Stores::kStreaming : Stores::kCached;
  {
    StreamingCopier streaming;
    for (const Bytes run : runs) {
      ForEachSlice(offset, run.size(), [&](const Slice& slice, uint64_t done, const Part& part) {
        const Bytes piece = run.subspan(done, slice.length);
        if (part.cast) return part.cast->Write(slice.offset, piece, stores);
        if (!part.bytes.Streams(stores)) {
          part.PrefetchBlockAfter(offset + done);
        } else if (part.bytes.axes().empty()) {
          std::byte* const to = part.bytes.base() + slice.shift + slice.offset;
          return streaming.Add({to, piece.data(), piece.size()});
        }
        part.bytes.Unpack(slice.offset, piece, slice.shift, stores);
      });
      offset += run.size();
    }
  }
  if (stores == Stores::kStreaming) EndStreaming();
}

uint64_t Payload::PreferredPieceAt(uint64_t offset) const {
  if (offset >= size_) return 0;
  const Part& part = *PartAt(offset);
  if (part.gpu != nullptr) return 0;
  if (part.cast) return part.cast->PreferredPieceAt(offset - part.start);
  if (part.bytes.axes().size() < 2) return 0;
  return part.bytes.PreferredPieceAt((offset - part.start) % part.bytes.size());
}

}  // namespace tensorferry
