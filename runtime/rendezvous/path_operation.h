#pragma once

#include "runtime/rendezvous/operation.h"
#include "runtime/rendezvous/rendezvous.h"
#include "tensorferry/path.h"

namespace tensorferry {

// Waits until the link to a peer is up, to report which path it takes.
class PathOperation : public Operation {
 public:
  using Operation::Operation;

  const Path& path() const { return path_; }

  void OnPeerPresent() override REQUIRES_ENGINE {
    if (absl::Status status = CheckPeerDevice(); !status.ok()) return Finish(status);
    if (rendezvous().LinkTo(peer()).is_up()) OnLinkUp();
  }
  void OnLinkUp() override REQUIRES_ENGINE {
    path_ = peer().link->DescribePath();
    Finish(absl::OkStatus());
  }
  void Interrupt(const absl::Status& status, const absl::Status&) override REQUIRES_ENGINE {
    Finish(status);
  }

 private:
  std::string Describe() const override { return "find the path to"; }
  std::string DescribeWait() const override { return "there is no link yet"; }

  Path path_;
};

}  // namespace tensorferry
