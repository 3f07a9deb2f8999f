#include "tensor/overlap.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr int64_t kMaxSearchSteps = 1 << 22;

// Sums of strides may pass 64 bits in a view that is wrong.
__extension__ using Wide = __int128;

// Decides whether a distance is a sum of strides, each taken a bounded number of times, and a
// remainder of at most `slack`. Two addresses meet exactly if it is.
class StrideSum {
 public:
  explicit StrideSum(Wide slack) : slack_(slack) {}

  void Add(int64_t stride, Wide max_count) {
    stride = std::abs(stride);
    if (stride == 0 || max_count == 0) return;
    const auto position = std::find_if(
        terms_.begin(), terms_.end(), [stride](const Term& term) { return term.stride <= stride; });
    if (position != terms_.end() && position->stride == stride) {
      position->max_count += max_count;
    } else {
      terms_.insert(position, {stride, max_count});
    }
  }

  bool Reaches(Wide distance) {
    Wide reach = slack_;
    int64_t divisor = 0;
    for (auto term = terms_.rbegin(); term != terms_.rend(); ++term) {
      term->reach_of_rest = reach;
      reach += term->stride * term->max_count;
      term->divisor = divisor = std::gcd(divisor, term->stride);
    }
    return distance >= 0 && distance <= reach && Search(0, distance);
  }

 private:
  struct Term {
    int64_t stride;
    Wide max_count;
    Wide reach_of_rest = 0;
    int64_t divisor = 0;  // Of this stride and all smaller ones.
  };

  bool Search(size_t next, Wide distance) {
    if (next == terms_.size() || ++steps_ > kMaxSearchSteps) return true;
    const Term& term = terms_[next];
    if (distance % term.divisor > slack_) return false;
    const Wide beyond_rest = std::max<Wide>(distance - term.reach_of_rest, 0);
    const Wide most = std::min(term.max_count, distance / term.stride);
    for (Wide count = (beyond_rest + term.stride - 1) / term.stride; count <= most; ++count) {
      if (Search(next + 1, distance - count * term.stride)) return true;
    }
    return false;
  }

  const Wide slack_;
  absl::InlinedVector<Term, 4> terms_;  // Largest stride first.
  int64_t steps_ = 0;
};

uint64_t AddressOf(const std::byte* byte) { return reinterpret_cast<uintptr_t>(byte); }

// A tensor's addresses from `begin` to `end`, gaps included.
struct Span {
  uint64_t begin;
  uint64_t end;
  size_t position;
};

void SortByBegin(std::vector<Span>& spans) {
  std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) {
    return std::tie(a.begin, a.position) < std::tie(b.begin, b.position);
  });
}

StridedAxis WidestAxis(const StridedBytes& tensor) {
  StridedAxis widest{1, 0};
  for (const StridedAxis& axis : tensor.axes()) {
    if (std::abs(axis.stride) > widest.stride) widest = {axis.extent, std::abs(axis.stride)};
  }
  return widest;
}

// The columns of a matrix all span nearly the same addresses, so every pair would be compared.
// Where the tensors share their widest stride, this reduces each span to one such row.
void FoldRows(std::span<const StridedBytes> tensors, std::vector<Span>& cluster) {
  const int64_t row = WidestAxis(tensors[cluster[0].position]).stride;
  std::vector<Span> folded;
  for (const Span& span : cluster) {
    const StridedAxis axis = WidestAxis(tensors[span.position]);
    const uint64_t width = span.end - span.begin - (axis.extent - 1) * axis.stride;
    if (row == 0 || axis.stride != row || width > static_cast<uint64_t>(row)) return;
    // Twice, since a span may wrap around the row's end.
    for (const uint64_t begin : {span.begin % row, span.begin % row + row}) {
      folded.push_back({begin, begin + width, span.position});
    }
  }
  SortByBegin(folded);
  cluster = std::move(folded);
}

// One view that covers all the destination's blocks, from the lowest to the highest.
StridedBytes HullOf(const Destination& destination) {
  const BlockIndex* index = destination.index;
  if (index == nullptr) return *destination.bytes;
  if (index->size() == 0) return {};
  return destination.bytes->Repeated(
      index->lowest() * destination.block_stride,
      {static_cast<uint64_t>(index->highest() - index->lowest()) + 1, destination.block_stride});
}

bool BlocksOverlap(const Destination& a, const Destination& b) {
  if (a.index == nullptr && b.index == nullptr) return true;
  std::vector<StridedBytes> blocks;
  const auto add = [&](const Destination& each) {
    if (each.index == nullptr) return blocks.push_back(*each.bytes);
    for (int64_t number : each.index->numbers()) {
      blocks.push_back(each.bytes->Repeated(number * each.block_stride, {1, 0}));
    }
  };
  add(a);
  const size_t of_a = blocks.size();
  add(b);
  return FindOverlap(blocks, [of_a](size_t i, size_t j) { return i < of_a && j >= of_a; })
      .has_value();
}

// The common case, which needs no sorting.
bool FollowEachOther(std::span<const Destination> destinations) {
  uint64_t end = 0;
  for (const Destination& each : destinations) {
    const MutableBytes extent = HullOf(each).Extent();
    if (extent.empty()) continue;
    if (AddressOf(extent.data()) < end) return false;
    end = AddressOf(extent.data()) + extent.size();
  }
  return true;
}

bool AreSame(const Destination& a, const Destination& b) {
  return a.bytes->IsSameMemory(*b.bytes) && a.index == b.index && a.block_stride == b.block_stride;
}

}  // namespace

bool SharesBytes(const StridedBytes& a, const StridedBytes& b) {
  if (a.size() == 0 || b.size() == 0) return false;
  // They share a byte if steps up from a's first byte and steps down from b's last can meet.
  StrideSum sum(Wide{a.run_size()} + b.run_size() - 2);
  for (const StridedBytes* tensor : {&a, &b}) {
    for (const StridedAxis& axis : tensor->axes()) sum.Add(axis.stride, axis.extent - 1);
  }
  const MutableBytes of_b = b.Extent();
  return sum.Reaches(Wide{AddressOf(of_b.data())} + of_b.size() - 1 - AddressOf(a.Extent().data()));
}

bool OverlapsItself(const StridedBytes& tensor) {
  const std::span<const StridedAxis> axes = tensor.axes();
  // Tries each i as the outermost axis in which two runs differ: by one step or more along it, and
  // in either direction along the inner axes.
  for (size_t i = 0; i < axes.size(); ++i) {
    StrideSum sum(2 * Wide{tensor.run_size() - 1});
    Wide distance = Wide{tensor.run_size() - 1} - std::abs(axes[i].stride);
    sum.Add(axes[i].stride, axes[i].extent - 2);
    for (const StridedAxis& inner : axes.first(i)) {
      sum.Add(inner.stride, 2 * Wide{inner.extent - 1});
      distance += Wide{inner.extent - 1} * std::abs(inner.stride);
    }
    if (sum.Reaches(distance)) return true;
  }
  return false;
}

std::optional<std::pair<size_t, size_t>> FindOverlap(
    std::span<const StridedBytes> tensors, absl::FunctionRef<bool(size_t, size_t)> counts) {
  std::vector<Span> spans;
  spans.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const MutableBytes extent = tensors[i].Extent();
    const uint64_t begin = AddressOf(extent.data());
    if (!extent.empty()) spans.push_back({begin, begin + extent.size(), i});
  }
  SortByBegin(spans);
  for (auto first = spans.begin(), last = first; first != spans.end(); first = last) {
    for (uint64_t end = (last++)->end; last != spans.end() && last->begin < end; ++last) {
      end = std::max(end, last->end);
    }
    if (last - first == 1) continue;
    std::vector<Span> cluster(first, last);
    FoldRows(tensors, cluster);
    for (auto a = cluster.begin(); a != cluster.end(); ++a) {
      for (auto b = a + 1; b != cluster.end() && b->begin < a->end; ++b) {
        const auto [i, j] = std::minmax(a->position, b->position);
        if (SharesBytes(tensors[i], tensors[j]) && counts(i, j)) return std::pair(i, j);
      }
    }
  }
  return std::nullopt;
}

absl::StatusOr<std::vector<Tie>> CheckDestinations(std::span<const Destination> destinations) {
  std::vector<Tie> ties;
  if (destinations.size() < 2 || FollowEachOther(destinations)) return ties;
  absl::flat_hash_map<const std::byte*, absl::InlinedVector<size_t, 1>> by_base(
      destinations.size());
  std::vector<StridedBytes> hulls(destinations.size());  // Empty for the second of a tie.
  for (size_t i = 0; i < destinations.size(); ++i) {
    StridedBytes hull = HullOf(destinations[i]);
    if (hull.size() == 0) continue;
    auto& earlier = by_base[destinations[i].bytes->base()];
    const auto* same = std::find_if(earlier.begin(), earlier.end(), [&](size_t position) {
      return AreSame(destinations[position], destinations[i]);
    });
    if (same != earlier.end()) {
      ties.push_back({*same, i});
    } else if (earlier.empty() || destinations[i].index != nullptr) {
      earlier.push_back(i);
      hulls[i] = std::move(hull);
    } else {
      return OverlapError(destinations[earlier[0]].name, destinations[i].name);
    }
  }
  const auto found = FindOverlap(
      hulls, [&](size_t i, size_t j) { return BlocksOverlap(destinations[i], destinations[j]); });
  if (!found) return ties;
  return OverlapError(destinations[found->first].name, destinations[found->second].name);
}

absl::Status OverlapError(std::string_view first, std::string_view other) {
  return Invalid("the destinations ", Quoted(first), " and ", Quoted(other),
                 " overlap, so some bytes would be written twice");
}

absl::Status TieError(std::string_view first, std::string_view other) {
  return Invalid("the destinations ", Quoted(first), " and ", Quoted(other),
                 " are the same memory, but their sources differ");
}

}  // namespace tensorferry
