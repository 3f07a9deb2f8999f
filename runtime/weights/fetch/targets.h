// Pairs what a reader wants with what is published.
#pragma once

#include <string>
#include <vector>

#include "base/text.h"
#include "devices/device_manager.h"
#include "runtime/weights/fetch/read_plan.h"

namespace tensorferry {

// Collects every reason why a fetch cannot begin, so that one error can list them all.
class FetchProblems {
 public:
  void AddMissing(const std::string& name) { missing_.push_back(Quoted(name)); }
  void AddMisfit(std::string text) { misfits_.push_back(std::move(text)); }
  void AddUncovered(const std::vector<Target>& targets, const std::vector<Piece>& pieces);

  // Whether sources that have gone might have had what is lacking.
  bool only_gaps() const { return misfits_.empty(); }
  absl::Status ToStatus() const;

 private:
  std::vector<std::string> missing_;
  std::vector<std::string> misfits_;
  std::vector<std::string> uncovered_;
};

// Shards that are the same memory become one target.
std::vector<Target> FitTargets(std::vector<LocalShard> out, const TensorCatalog& catalog, bool cast,
                               FetchProblems& problems);

// Whether names that are the same memory at the publishers get one target.
enum class Ties { kShared, kApart };

// Every tensor whole, still without memory.
std::vector<Target> WholeTargets(const TensorCatalog& catalog, Ties ties, FetchProblems& problems);
absl::Status CheckAllocatable(std::span<const Target> targets, const Device& device, size_t limit);
// Gives memory to WholeTargets' result, and returns each target's tensor.
absl::StatusOr<std::vector<Tensor>> AllocateTargets(std::vector<Target>& targets,
                                                    const Device& device, size_t limit);
// Those tensors under every published name.
std::vector<std::pair<std::string, Tensor>> NameTensors(std::vector<Tensor> tensors,
                                                        const std::vector<Target>& targets,
                                                        const TensorCatalog& catalog);

// The shards that a reader can serve once it has filled its targets, and the target of each.
std::pair<std::vector<LocalShard>, std::vector<uint32_t>> ServableShards(
    const std::vector<Target>& targets, const TensorCatalog& catalog);

}  // namespace tensorferry
