#include "runtime/pools/paged_tensor.h"

#include "absl/container/flat_hash_set.h"

#include "base/limits.h"
#include "runtime/rendezvous/send_operation.h"

namespace tensorferry {
namespace {

absl::StatusOr<size_t> DimensionOf(const char* what, int dim, size_t rank) {
  const auto count = static_cast<int>(rank);
  if (dim >= -count && dim < count) return dim < 0 ? dim + count : dim;
  return Invalid(what, " is ", dim, ", but the tensor has ", rank, " dimensions");
}

absl::StatusOr<PagedTensor> Check(const std::string& name, const TensorView& view, int block_dim,
                                  Access access, Locator& locator) {
  FERRY_RETURN_IF_ERROR(CheckSize("its name", name.size(), kMaxNameSize));
  FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, StridedBytes::From(view, access));
  FERRY_ASSIGN_OR_RETURN(const size_t dim, DimensionOf("block_dim", block_dim, view.shape.size()));
  FERRY_ASSIGN_OR_RETURN(Gpu * gpu, locator.Locate(view.device, bytes));
  return PagedTensor{name, view, dim, bytes.Extent(), gpu};
}

}  // namespace

absl::Status InLayer(std::string_view name, const absl::Status& status) {
  return name.empty() || status.ok() ? status : WithContext("layer " + Quoted(name), status);
}

absl::StatusOr<std::vector<PagedTensor>> PagedTensor::From(const TensorGroup& group, int block_dim,
                                                           Access access, Locator& locator) {
  if (group.empty()) return Invalid("there are no tensors");
  FERRY_RETURN_IF_ERROR(CheckCount("layers", group.size(), kMaxTensorsInMessage));
  FERRY_RETURN_IF_ERROR(CheckDistinctNames(group));
  std::vector<PagedTensor> layers;
  layers.reserve(group.size());
  for (const auto& [name, view] : group) {
    absl::StatusOr<PagedTensor> layer = Check(name, view, block_dim, access, locator);
    if (!layer.ok()) return InLayer(name, layer.status());
    layers.push_back(*std::move(layer));
  }
  locator.Preload();
  return layers;
}

absl::Status PagedTensor::CheckIndex(const BlockIndex& index) const {
  if (index.lowest() >= 0 && index.highest() < block_count()) return absl::OkStatus();
  return InLayer(
      name, Invalid("there is no block ", index.lowest() < 0 ? index.lowest() : index.highest(),
                    ": the tensor has ", block_count()));
}

absl::Status PagedTensor::AppendTo(Payload& payload, const Box& part,
                                   const std::shared_ptr<const BlockIndex>& index) const {
  FERRY_RETURN_IF_ERROR(CheckIndex(*index));
  if (index->size() == 0 || part.volume() == 0) return absl::OkStatus();
  Box first = part;
  first.shape[block_dim] = 1;
  const TensorView block = PartOf(view, Box::Whole(view.shape), first);
  FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, StridedBytes::From(block, Access::kRead));
  if (bytes.size() > (kMaxMessageSize - payload.size()) / index->size()) {
    return Invalid("the blocks take more than the limit of ", FormatByteSize(kMaxMessageSize));
  }
  // A dimension of extent 1 may have any stride.
  const int64_t stride = block_count() > 1 ? block.strides[block_dim] : 0;
  payload.AppendBlocks(std::move(bytes), stride * static_cast<int64_t>(SizeOf(view.dtype)), index,
                       gpu);
  return absl::OkStatus();
}

absl::StatusOr<Box> ApplySlices(const Dims& shape, int block_dim,
                                std::span<const DimRange> slices) {
  Box box = Box::Whole(shape);
  FERRY_ASSIGN_OR_RETURN(const size_t blocks, DimensionOf("block_dim", block_dim, shape.size()));
  std::vector<bool> sliced(shape.size());
  for (const DimRange& range : slices) {
    FERRY_ASSIGN_OR_RETURN(const size_t dim,
                           DimensionOf("a slice's dimension", range.dim, shape.size()));
    if (dim == blocks) return Invalid("dimension ", dim, " counts blocks: an index chooses them");
    if (sliced[dim]) return Invalid("dimension ", dim, " has two slices");
    if (range.start < 0 || range.start > range.stop || range.stop > shape[dim]) {
      return Invalid("the slice ", range.start, ":", range.stop, " does not lie within dimension ",
                     dim, ", which has ", shape[dim], " elements");
    }
    sliced[dim] = true;
    box.offset[dim] = range.start;
    box.shape[dim] = range.stop - range.start;
  }
  return box;
}

absl::Status CheckDistinct(const BlockIndex& index) {
  const auto twice = [](int64_t number) {
    return Invalid("block ", number, " would be written twice");
  };
  constexpr uint64_t kMaxBitsForEachBlock = 1024;
  const uint64_t span = static_cast<uint64_t>(index.highest()) - index.lowest();
  if (span / kMaxBitsForEachBlock < index.size()) {
    std::vector<uint64_t> seen(span / 64 + 1);  // A vector of bools takes twice as long.
    const uint64_t lowest = index.lowest();
    for (int64_t number : index.numbers()) {
      const uint64_t place = number - lowest;
      const uint64_t bit = uint64_t{1} << (place % 64);
      if ((seen[place / 64] & bit) != 0) return twice(number);
      seen[place / 64] |= bit;
    }
    return absl::OkStatus();
  }
  absl::flat_hash_set<int64_t> seen(index.size());
  for (int64_t number : index.numbers()) {
    if (!seen.insert(number).second) return twice(number);
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
