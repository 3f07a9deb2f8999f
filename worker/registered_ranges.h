#pragma once

#include <vector>

#include "dataplane/transport/transports.h"

namespace tensorferry {

// Keeps a pool's or prepared transfer's memory registered for RDMA. It gives up at the first
// failure: each transfer then tries for itself, and reports a failure in its Path. It has no lock.
class RegisteredRanges {
 public:
  void Add(const Transports& transports, MutableBytes range, Gpu* gpu) {
    if (range.empty() || refused_) return;
    absl::StatusOr<MemoryRegistration> registration = transports.Register(range, gpu);
    refused_ = !registration.ok();
    if (registration.ok()) registrations_.push_back(*std::move(registration));
  }

 private:
  std::vector<MemoryRegistration> registrations_;
  bool refused_ = false;
};

}  // namespace tensorferry
