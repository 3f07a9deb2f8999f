#include "runtime/weights/fetch/targets.h"

#include <map>

#include "absl/strings/str_join.h"

#include "base/status.h"
#include "base/system.h"
#include "tensor/dtype.h"
#include "tensor/elementwise.h"
#include "tensor/overlap.h"

namespace tensorferry {
namespace {

std::string DescribeWhole(const ShardSpec& spec) {
  return DescribeTensor(spec.published_dtype, spec.global_shape);
}

bool PublishersAgree(const TensorCatalog::Holdings& tensor, FetchProblems& problems) {
  const ShardSpec& first = *tensor[0].spec;
  for (const TensorCatalog::Holding& other : tensor) {
    if (other.spec->published_dtype == first.published_dtype &&
        other.spec->global_shape == first.global_shape)
      continue;
    problems.AddMisfit(absl::StrCat(Quoted(first.name), " is published both as ",
                                    DescribeWhole(first), " and as ", DescribeWhole(*other.spec)));
    return false;
  }
  return true;
}

bool Fits(const ShardSpec& wanted, const ShardSpec& published, bool cast, FetchProblems& problems) {
  const bool same_shape = wanted.global_shape == published.global_shape;
  const bool castable = IsCastableFloat(published.published_dtype) && IsCastableFloat(wanted.dtype);
  if (same_shape && (wanted.dtype == published.published_dtype || (cast && castable))) return true;
  problems.AddMisfit(absl::StrCat(Quoted(wanted.name), " is ", DescribeWhole(published),
                                  " but wanted as ", DescribeWhole(wanted),
                                  !same_shape ? ""
                                  : castable  ? " without `cast`"
                                  : cast      ? ", to which there is no cast"
                                              : ""));
  return false;
}

}  // namespace

void FetchProblems::AddUncovered(const std::vector<Target>& targets,
                                 const std::vector<Piece>& pieces) {
  std::map<uint32_t, Box> bounds;
  for (const Piece& piece : pieces) {
    bounds.try_emplace(piece.target, piece.box).first->second.Enclose(piece.box);
  }
  for (const auto& [target, bound] : bounds) {
    uncovered_.push_back(Quoted(targets[target].shard.spec.name) + bound.ToString());
  }
}

absl::Status FetchProblems::ToStatus() const {
  std::vector<std::string> parts;
  if (!missing_.empty()) parts.push_back("not published: " + ListNames(missing_));
  if (!misfits_.empty()) parts.push_back(ListNames(misfits_));
  if (!uncovered_.empty()) parts.push_back("no published shards cover " + ListNames(uncovered_));
  if (parts.empty()) return absl::OkStatus();
  return {only_gaps() ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
          absl::StrJoin(parts, "; ")};
}

std::vector<Target> FitTargets(std::vector<LocalShard> out, const TensorCatalog& catalog, bool cast,
                               FetchProblems& problems) {
  std::vector<Target> targets;
  targets.reserve(out.size());
  std::vector<bool> published_ties(out.size());
  std::vector<std::optional<size_t>> targets_by_tie(out.size());
  std::vector<const ShardSpec*> unpublished;
  // Each is checked once, since it may have as many shards as `out` has.
  absl::flat_hash_map<const TensorCatalog::Holdings*, bool> agreed;
  for (LocalShard& shard : out) {
    const TensorCatalog::Holdings* published = catalog.Find(shard.spec.name);
    if (published == nullptr) {
      unpublished.push_back(&shard.spec);
      continue;
    }
    published_ties[shard.spec.tie] = true;
    const auto [agree, is_new] = agreed.try_emplace(published);
    if (is_new) agree->second = PublishersAgree(*published, problems);
    if (!agree->second || !Fits(shard.spec, *(*published)[0].spec, cast, problems)) continue;
    std::optional<size_t>& place = targets_by_tie[shard.spec.tie];
    if (!place) {
      place = targets.size();
      targets.push_back({std::move(shard), published});
      continue;
    }
    Target& target = targets[*place];
    if (target.published_dtype != (*published)[0].spec->published_dtype) {
      problems.AddMisfit(std::string(TieError(target.shard.spec.name, shard.spec.name).message()));
    } else if (catalog.TieOf(*target.published) != catalog.TieOf(*published)) {
      target.tied_tensors.push_back(published);
    }
  }
  for (const ShardSpec* spec : unpublished) {
    if (!published_ties[spec->tie]) problems.AddMissing(spec->name);
  }
  return targets;
}

std::vector<Target> WholeTargets(const TensorCatalog& catalog, Ties ties, FetchProblems& problems) {
  std::vector<Target> targets;
  for (const TensorCatalog::Holdings& tensor : catalog.tensors()) {
    if (!PublishersAgree(tensor, problems)) continue;
    ShardSpec spec = *tensor[0].spec;
    // A chain of ties is not followed: its links are fetched each by itself.
    const TensorCatalog::Holdings& tie = *catalog.Find(catalog.TieOf(tensor));
    if (ties == Ties::kShared && &tie != &tensor && catalog.TieOf(tie) == tie[0].spec->name)
      continue;
    spec.dtype = spec.published_dtype;
    spec.box = Box::Whole(spec.global_shape);
    targets.push_back({{std::move(spec), {}, {}}, &tensor});
  }
  return targets;
}

absl::Status CheckAllocatable(std::span<const Target> targets, const Device& device, size_t limit) {
  if (device.gpu == nullptr) limit = std::min<uint64_t>(limit, PhysicalMemory());
  uint64_t total = 0;
  for (const Target& target : targets) {
    const uint64_t size = target.size();
    if (size > limit - total) {
      return Error(absl::StatusCode::kResourceExhausted, "the tensors take more than ",
                   FormatByteSize(limit),
                   ", which is this host's memory or the worker's allocation_limit");
    }
    total += size;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> AllocateTargets(std::vector<Target>& targets,
                                                    const Device& device, size_t limit) {
  FERRY_RETURN_IF_ERROR(CheckAllocatable(targets, device, limit));
  std::vector<Tensor> tensors;
  for (Target& target : targets) {
    LocalShard& shard = target.shard;
    FERRY_ASSIGN_OR_RETURN(Tensor tensor, device.Allocate(shard.spec.dtype, shard.spec.global_shape,
                                                          shard.spec.origin));
    shard.view = tensor.view();
    shard.extent = {tensor.data<std::byte>(), shard.view.byte_size()};
    shard.gpu = device.gpu;
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

std::vector<std::pair<std::string, Tensor>> NameTensors(std::vector<Tensor> tensors,
                                                        const std::vector<Target>& targets,
                                                        const TensorCatalog& catalog) {
  absl::flat_hash_map<absl::string_view, Tensor> by_name(targets.size());
  for (size_t i = 0; i < targets.size(); ++i)
    by_name.emplace(targets[i].shard.spec.name, std::move(tensors[i]));
  std::vector<std::pair<std::string, Tensor>> named;
  for (const TensorCatalog::Holdings& tensor : catalog.tensors()) {
    const std::string& name = tensor[0].spec->name;
    named.emplace_back(name, by_name.at(by_name.contains(name) ? name : catalog.TieOf(tensor)));
  }
  return named;
}

std::pair<std::vector<LocalShard>, std::vector<uint32_t>> ServableShards(
    const std::vector<Target>& targets, const TensorCatalog& catalog) {
  // A tensor that has several names is served under all of them.
  absl::flat_hash_map<absl::string_view, std::vector<const std::string*>> aliases;
  for (const TensorCatalog::Holdings& tensor : catalog.tensors()) {
    const std::string& tie = catalog.TieOf(tensor);
    if (tie == tensor[0].spec->name) continue;
    std::vector<const std::string*>& names = aliases[tie];
    if (names.empty()) names.push_back(&tie);
    names.push_back(&tensor[0].spec->name);
  }

  std::vector<LocalShard> shards;
  std::vector<uint32_t> target_of_shard;
  for (uint32_t i = 0; i < targets.size(); ++i) {
    const Target& target = targets[i];
    const auto tied = aliases.find(catalog.TieOf(*target.published));
    std::vector names = tied != aliases.end() ? tied->second : std::vector{&target.shard.spec.name};
    for (const TensorCatalog::Holdings* tied : target.tied_tensors)
      names.push_back(&(*tied)[0].spec->name);
    for (const std::string* name : names) {
      ShardSpec& spec = shards.emplace_back(target.shard).spec;
      spec.name = *name;
      spec.published_dtype = target.published_dtype;
      spec.origin = (*target.published)[0].spec->origin;
      target_of_shard.push_back(i);
    }
  }
  FindTies(shards);
  return {std::move(shards), std::move(target_of_shard)};
}

}  // namespace tensorferry
