#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "proto/jobs.pb.h"

namespace tensorferry {

// What one consumer has taken, by which it knows a repeat. Not thread-safe.
class Deliveries {
 public:
  enum class Verdict : uint8_t {
    kNext,
    kRepeat,
    kEarly,  // Something before it has not come.
  };

  Verdict Judge(const v1::ElementTag& tag) const;
  // For an element or end that is next.
  void Take(const v1::ElementTag& tag);

  bool has_ends_to_tell() const { return ends_to_tell_ > 0; }
  void AddTo(v1::ConsumeJobRequest& request) const;
  // The master has stored `request`.
  void Confirm(const v1::ConsumeJobRequest& request, uint64_t first_open_turn);

 private:
  std::map<uint64_t, v1::ConsumeJobRequest::Position> positions_;  // By turn.
  size_t ends_to_tell_ = 0;
  // A worker that was stuck may send a turn again at any time.
  std::set<uint64_t> finished_;
  uint64_t first_open_turn_ = 0;
};

}  // namespace tensorferry
