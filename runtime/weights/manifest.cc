#include "runtime/weights/manifest.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"

#include "base/limits.h"
#include "tensor/dtype.h"
#include "tensor/elementwise.h"
#include "tensor/overlap.h"

namespace tensorferry {
namespace {

absl::Status CheckPlace(const ShardSpec& spec) {
  const size_t rank = spec.box.shape.size();
  if (spec.global_shape.size() != rank || spec.box.offset.size() != rank) {
    return Invalid("the tensor has ", rank, " dimensions, its offset ", spec.box.offset.size(),
                   " and its global shape ", spec.global_shape.size());
  }
  FERRY_RETURN_IF_ERROR(CheckedByteSize(SizeOf(spec.dtype), spec.global_shape).status());
  if (Box::Whole(spec.global_shape).Contains(spec.box)) return absl::OkStatus();
  return Invalid(DescribeTensor(spec.dtype, spec.box.shape), " at the offset [",
                 absl::StrJoin(spec.box.offset, ","), "] does not lie within the global shape [",
                 absl::StrJoin(spec.global_shape, ","), "]");
}

absl::StatusOr<LocalShard> CheckShard(const std::string& name, const Shard& shard, Access access,
                                      Locator& locator) {
  const TensorView& view = shard.tensor;
  FERRY_RETURN_IF_ERROR(CheckSize("its name", name.size(), kMaxNameSize));
  FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, StridedBytes::From(view, access));
  FERRY_ASSIGN_OR_RETURN(Gpu * gpu, locator.Locate(view.device, bytes));
  const bool whole = shard.offset.empty() && shard.global_shape.empty();
  ShardSpec spec{name, view.dtype, view.origin, whole ? view.shape : shard.global_shape,
                 shard.offset.empty() ? Box::Whole(view.shape) : Box{shard.offset, view.shape}};
  FERRY_RETURN_IF_ERROR(CheckPlace(spec));
  return LocalShard{std::move(spec), view, bytes.Extent(), gpu};
}

}  // namespace

bool HaveSameLayout(const LocalShard& a, const LocalShard& b) {
  return a.spec.dtype == b.spec.dtype && a.spec.global_shape == b.spec.global_shape &&
         a.spec.box.offset == b.spec.box.offset && a.view.shape == b.view.shape &&
         StridesOf(a.view) == StridesOf(b.view);
}

absl::StatusOr<StridedBytes> LocalShard::BytesOf(const Box& part) const {
  return StridedBytes::From(PartOf(view, spec.box, part), Access::kRead);
}

StridedBytes LocalShard::bytes() const {
  return StridedBytes::From(view, Access::kRead).value_or(StridedBytes());  // It was checked.
}

absl::StatusOr<std::vector<LocalShard>> CheckShards(const ShardGroup& group, Access access,
                                                    Locator& locator) {
  FERRY_RETURN_IF_ERROR(CheckCount("shards", group.size(), kMaxTensorsInMessage));
  std::vector<LocalShard> shards;
  shards.reserve(group.size());
  for (const auto& [name, shard] : group) {
    absl::StatusOr<LocalShard> checked = CheckShard(name, shard, access, locator);
    if (!checked.ok()) return WithContext(Quoted(name), checked.status());
    shards.push_back(*std::move(checked));
  }
  locator.Preload();
  FindTies(shards);
  return shards;
}

absl::Status CheckApart(const std::vector<LocalShard>& shards) {
  std::vector<StridedBytes> bytes(shards.size());
  std::vector<Destination> destinations(shards.size());
  for (size_t i = 0; i < shards.size(); ++i) {
    bytes[i] = shards[i].bytes();
    destinations[i] = {shards[i].spec.name, &bytes[i]};
  }
  FERRY_ASSIGN_OR_RETURN(const std::vector<Tie> ties, CheckDestinations(destinations));
  for (const Tie& tie : ties) {
    const ShardSpec& first = shards[tie.first].spec;
    const ShardSpec& other = shards[tie.other].spec;
    if (first.tie != other.tie) return OverlapError(first.name, other.name);
  }
  return absl::OkStatus();
}

void FindTies(std::vector<LocalShard>& shards) {
  absl::flat_hash_map<const void*, uint32_t> lowest(shards.size());  // By address.
  for (uint32_t i = 0; i < shards.size(); ++i) {
    if (shards[i].extent.empty()) continue;
    uint32_t& first = lowest.try_emplace(shards[i].view.data, i).first->second;
    if (shards[i].spec.name < shards[first].spec.name && HaveSameLayout(shards[i], shards[first]))
      first = i;
  }
  for (uint32_t i = 0; i < shards.size(); ++i) {
    const uint32_t first = shards[i].extent.empty() ? i : lowest[shards[i].view.data];
    shards[i].spec.tie = first != i && HaveSameLayout(shards[i], shards[first]) ? first : i;
  }
}

absl::StatusOr<std::string> EncodeManifest(const std::vector<LocalShard>& shards) {
  v1::Manifest manifest;
  for (const LocalShard& shard : shards) {
    const ShardSpec& spec = shard.spec;
    manifest.add_name_sizes(spec.name.size());
    manifest.mutable_names()->append(spec.name);
    manifest.add_dtypes(static_cast<uint32_t>(spec.dtype));
    manifest.add_published_dtypes(static_cast<uint32_t>(spec.published_dtype));
    manifest.add_origins(static_cast<uint32_t>(spec.origin));
    manifest.add_ranks(spec.global_shape.size());
    manifest.add_ties(spec.tie);
    for (const Dims* dims : {&spec.global_shape, &spec.box.offset, &spec.box.shape}) {
      manifest.mutable_dims()->Add(dims->begin(), dims->end());
    }
  }
  std::string encoded = manifest.SerializeAsString();
  FERRY_RETURN_IF_ERROR(CheckSize("the list of names and shapes", encoded.size(), kMaxCallSize));
  return encoded;
}

absl::StatusOr<Manifest> DecodeManifest(const std::string& encoded) {
  absl::Status malformed = absl::DataLossError("its list of shards is malformed");
  v1::Manifest lists;
  if (!lists.ParseFromString(encoded)) return malformed;
  const int count = lists.name_sizes_size();
  for (const auto* list : {&lists.dtypes(), &lists.published_dtypes(), &lists.origins(),
                           &lists.ranks(), &lists.ties()}) {
    if (list->size() != count) return malformed;
  }
  Manifest manifest;
  manifest.reserve(count);
  std::string_view names = lists.names();
  auto next = lists.dims().begin();
  for (int i = 0; i < count; ++i) {
    ShardSpec& spec = manifest.emplace_back();
    if (lists.name_sizes(i) > names.size()) return malformed;
    spec.name = names.substr(0, lists.name_sizes(i));
    names.remove_prefix(spec.name.size());
    spec.dtype = static_cast<DType>(lists.dtypes(i));
    spec.published_dtype = static_cast<DType>(lists.published_dtypes(i));
    spec.origin = static_cast<Origin>(lists.origins(i));
    spec.tie = lists.ties(i);
    const int64_t rank = lists.ranks(i);
    if (3 * rank > lists.dims().end() - next) return malformed;
    for (Dims* dims : {&spec.global_shape, &spec.box.offset, &spec.box.shape}) {
      dims->assign(next, next + rank);
      next += rank;
    }
    if (spec.tie >= static_cast<uint32_t>(count) || SizeOf(spec.dtype) == 0 ||
        !CanCast(spec.published_dtype, spec.dtype) || !CheckPlace(spec).ok())
      return malformed;
  }
  return manifest;
}

bool CanCast(DType from, DType to) {
  return from == to || (IsCastableFloat(from) && IsCastableFloat(to));
}

absl::Status ChangedSinceOffered(const std::string& name) {
  return Error(absl::StatusCode::kFailedPrecondition, "it has changed ", Quoted(name),
               " since it offered that version without a copy");
}

void AddPiece(v1::ReadShards& pieces, uint32_t shard, const Box& box) {
  pieces.add_shards(shard);
  pieces.mutable_dims()->Add(box.offset.begin(), box.offset.end());
  pieces.mutable_dims()->Add(box.shape.begin(), box.shape.end());
}

}  // namespace tensorferry
