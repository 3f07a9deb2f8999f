#include "dataplane/payload_pins.h"

#include <algorithm>

namespace tensorferry {
namespace {

constexpr ptrdiff_t kWidestGap = 1 << 20;

std::byte* EndOf(MutableBytes bytes) { return bytes.data() + bytes.size(); }

}  // namespace

PayloadPins::PayloadPins(MemoryPinner& pinner, const Payload& payload) : pinner_(pinner) {
  std::vector<MutableBytes> extents = payload.Extents();
  std::sort(extents.begin(), extents.end(),
            [](MutableBytes a, MutableBytes b) { return a.data() < b.data(); });
  for (MutableBytes extent : extents) {
    if (regions_.empty() || extent.data() - EndOf(regions_.back()) > kWidestGap) {
      regions_.push_back(extent);
    } else {
      regions_.back() = {regions_.back().data(), std::max(EndOf(regions_.back()), EndOf(extent))};
    }
  }
}

absl::StatusOr<std::shared_ptr<PinnedRange>> PayloadPins::At(MutableBytes run) {
  if (last_ != nullptr && last_->Contains(run.data())) return last_;
  last_ = nullptr;
  const auto region = std::prev(std::upper_bound(
      regions_.begin(), regions_.end(), run.data(),
      [](const std::byte* address, MutableBytes each) { return address < each.data(); }));
  const size_t most = pinner_.largest_pin();
  const size_t start = (run.data() - region->data()) / most * most;
  const MutableBytes piece = region->subspan(start, std::min(most, region->size() - start));

  const MutableBytes own = run.first(std::min<size_t>(run.size(), EndOf(piece) - run.data()));
  // A permuted view comes back to a piece for every run.
  const MutableBytes wanted = visited_.insert(piece.data()).second ? piece : own;
  absl::StatusOr<std::shared_ptr<PinnedRange>> pinned = pinner_.Pin(wanted);
  // A gap between two tensors need not be mapped.
  if (!pinned.ok() && own.size() < wanted.size()) pinned = pinner_.Pin(own);
  if (pinned.ok()) last_ = *pinned;
  return pinned;
}

}  // namespace tensorferry
