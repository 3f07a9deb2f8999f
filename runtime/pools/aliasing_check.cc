#include "runtime/pools/aliasing_check.h"

#include <unistd.h>

#include "absl/container/flat_hash_set.h"

#include "base/system.h"
#include "tensor/overlap.h"

namespace tensorferry {
namespace {

// Bounds the memory of the comparison, and its time under the engine lock.
constexpr size_t kMaxRuns = size_t{1} << 20;

absl::StatusOr<std::vector<PagedTensor>> CallersTensors(const v1::MoveBlocks& move,
                                                        const std::vector<PagedTensor>& layers) {
  if (move.caller_tensors_size() != move.layers_size()) return Invalid("the request is malformed");
  std::vector<PagedTensor> tensors;
  for (int i = 0; i < move.layers_size(); ++i) {
    const PagedTensor& layer = layers[move.layers(i)];
    const v1::MoveBlocks::View& described = move.caller_tensors(i);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared.
    const TensorView view(reinterpret_cast<void*>(described.address()), layer.view.dtype,
                          Dims(described.shape().begin(), described.shape().end()),
                          Dims(described.strides().begin(), described.strides().end()));
    if (view.shape.size() != layer.view.shape.size()) return Invalid("the request is malformed");
    FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, StridedBytes::From(view, Access::kRead));
    tensors.push_back({layer.name, view, layer.block_dim, bytes.Extent(), nullptr});
  }
  return tensors;
}

bool IsSame(const TensorView& one, const TensorView& other) {
  return one.data == other.data && one.shape == other.shape && StridesOf(one) == StridesOf(other);
}

absl::Status CheckNumbersApart(const BlockIndex& owners, const BlockIndex& callers) {
  const absl::flat_hash_set<int64_t> taken(callers.numbers().begin(), callers.numbers().end());
  for (int64_t number : owners.numbers()) {
    if (taken.contains(number)) return Invalid("block ", number, " would be both read and written");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Bytes>> RunsOf(const Payload& payload) {
  std::vector<Bytes> runs;
  for (uint64_t offset = 0; offset < payload.size(); offset += runs.back().size()) {
    if (runs.size() == kMaxRuns) {
      return Invalid("the caller's tensors lie among the pool's, in more than ", kMaxRuns,
                     " pieces: move fewer blocks at once, or give the pool's own tensors");
    }
    runs.emplace_back(payload.RunAt(offset));
  }
  return runs;
}

absl::Status CheckBytesApart(const Payload& owners, const Payload& callers) {
  FERRY_ASSIGN_OR_RETURN(const std::vector<Bytes> owners_runs, RunsOf(owners));
  FERRY_ASSIGN_OR_RETURN(const std::vector<Bytes> callers_runs, RunsOf(callers));
  const Footprint taken(callers_runs);
  if (std::ranges::none_of(owners_runs, [&](Bytes run) { return taken.Touches(run); })) {
    return absl::OkStatus();
  }
  return Invalid("the caller's blocks overlap the pool's: memory would be both read and written");
}

}  // namespace

uint64_t ProcessIdentity() {
  static const uint64_t salt = RandomId();
  return salt + getpid();
}

void DescribeCallersBlocks(const std::vector<PagedTensor>& tensors, const BlockIndex& index,
                           v1::MoveBlocks& move) {
  move.mutable_caller_index()->Add(index.numbers().begin(), index.numbers().end());
  for (const PagedTensor& tensor : tensors) {
    v1::MoveBlocks::View& view = *move.add_caller_tensors();
    view.set_address(reinterpret_cast<uintptr_t>(tensor.view.data));
    view.mutable_shape()->Add(tensor.view.shape.begin(), tensor.view.shape.end());
    view.mutable_strides()->Add(tensor.view.strides.begin(), tensor.view.strides.end());
  }
}

absl::Status CheckNoAliasing(const v1::MoveBlocks& move, const std::vector<PagedTensor>& layers,
                             const BlockIndex& index, const Payload& selected) {
  if (move.caller_tensors().empty()) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const std::vector<PagedTensor> tensors, CallersTensors(move, layers));
  const Footprint spanned = FootprintOfExtents(tensors);
  bool near = false;
  bool same = true;
  for (int i = 0; i < move.layers_size(); ++i) {
    const PagedTensor& layer = layers[move.layers(i)];
    near = near || spanned.Touches(layer.extent);
    same = same && IsSame(layer.view, tensors[i].view);
  }
  if (!near) return absl::OkStatus();

  const auto callers_index = std::make_shared<const BlockIndex>(
      std::vector(move.caller_index().begin(), move.caller_index().end()));
  if (same) return CheckNumbersApart(index, *callers_index);
  Payload callers;
  for (const PagedTensor& tensor : tensors) {
    FERRY_RETURN_IF_ERROR(tensor.AppendTo(callers, Box::Whole(tensor.view.shape), callers_index));
  }
  return CheckBytesApart(selected, callers);
}

}  // namespace tensorferry
