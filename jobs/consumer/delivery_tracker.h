#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "proto/jobs.pb.h"

namespace tensorferry {

// Which elements one consumer has taken, so that it takes each once and in order even if a task
// runs again. Its JobConsumer owns it. Not thread-safe.
class DeliveryTracker {
 public:
  enum class Order : uint8_t {
    kNext,
    kDuplicate,
    kEarly,  // An earlier element of its task has not arrived.
  };

  Order Classify(const v1::ElementTag& tag) const;
  // Records an element, or a task's end, that is kNext.
  void Take(const v1::ElementTag& tag);

  bool has_unreported_ends() const { return unreported_ends_ > 0; }
  void AddTo(v1::ConsumeJobRequest& request) const;
  // The master has stored `request`.
  void Confirm(const v1::ConsumeJobRequest& request, uint64_t first_open_turn);

 private:
  std::map<uint64_t, v1::ConsumeJobRequest::Position> positions_;  // By turn.
  size_t unreported_ends_ = 0;
  // Finished turns, which a worker that was stuck may still send again.
  std::set<uint64_t> finished_;
  uint64_t first_open_turn_ = 0;
};

}  // namespace tensorferry
