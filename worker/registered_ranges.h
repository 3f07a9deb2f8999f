#pragma once

#include <memory>
#include <vector>

#include "dataplane/transport/transports.h"

namespace tensorferry {

// Keeps memory ready for RDMA. What cannot be registered now is tried again by each transfer, which
// also says so in the path report.
class RegisteredRanges {
 public:
  void Add(const Transports& transports, MutableBytes range, Gpu* gpu) {
    if (range.empty() || refused_) return;
    absl::StatusOr<std::shared_ptr<void>> registration = transports.Register(range, gpu);
    refused_ = !registration.ok();
    if (registration.ok()) registrations_.push_back(*std::move(registration));
  }

 private:
  std::vector<std::shared_ptr<void>> registrations_;
  bool refused_ = false;
};

}  // namespace tensorferry
