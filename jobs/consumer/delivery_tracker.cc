#include "jobs/consumer/delivery_tracker.h"

#include <algorithm>

namespace tensorferry {

DeliveryTracker::Order DeliveryTracker::Classify(const v1::ElementTag& tag) const {
  if (tag.turn() < first_open_turn_ || finished_.contains(tag.turn())) return Order::kDuplicate;
  const auto position = positions_.find(tag.turn());
  // An earlier consumer may have taken the first ones.
  const uint64_t next =
      std::max(tag.first_element(), position == positions_.end() ? 0 : position->second.taken());
  if (tag.index() > next) return Order::kEarly;
  return tag.index() == next || tag.end_of_attempt() != 0 ? Order::kNext : Order::kDuplicate;
}

void DeliveryTracker::Take(const v1::ElementTag& tag) {
  v1::ConsumeJobRequest::Position& position = positions_[tag.turn()];
  position.set_turn(tag.turn());
  if (tag.end_of_attempt() == 0) return position.set_taken(tag.index() + 1);
  position.set_taken(std::max({position.taken(), tag.first_element(), tag.index()}));
  position.set_finished_by(tag.end_of_attempt());
  finished_.insert(tag.turn());
  ++unreported_ends_;
}

void DeliveryTracker::AddTo(v1::ConsumeJobRequest& request) const {
  for (const auto& [turn, position] : positions_) *request.add_positions() = position;
}

void DeliveryTracker::Confirm(const v1::ConsumeJobRequest& request, uint64_t first_open_turn) {
  for (const v1::ConsumeJobRequest::Position& reported : request.positions()) {
    if (reported.finished_by() != 0) positions_.erase(reported.turn());
  }
  first_open_turn_ = std::max(first_open_turn_, first_open_turn);
  positions_.erase(positions_.begin(), positions_.lower_bound(first_open_turn_));
  finished_.erase(finished_.begin(), finished_.lower_bound(first_open_turn_));
  unreported_ends_ = std::count_if(positions_.begin(), positions_.end(), [](const auto& entry) {
    return entry.second.finished_by() != 0;
  });
}

}  // namespace tensorferry
