#pragma once

#include "runtime/rendezvous/operation.h"
#include "runtime/rendezvous/rendezvous.h"
#include "tensorferry/path.h"

namespace tensorferry {

// Waits until the link to a peer is up.
class PathOperation : public Operation {
 public:
  using Operation::Operation;

  const Path& path() const { return path_; }

  std::optional<int64_t> step() const override { return std::nullopt; }
  void OnPeerPresent() override {
    if (absl::Status status = CheckPeerDevice(); !status.ok()) return Finish(status);
    if (rendezvous().LinkTo(peer()).is_up()) OnLinkUp();
  }
  void OnLinkUp() override {
    path_ = peer().link->path();
    Finish(absl::OkStatus());
  }
  void OnPeerLost(const absl::Status& status) override { Finish(status); }
  void Interrupt(const absl::Status& status, const absl::Status& /*for_peer*/) override {
    Finish(status);
  }

 private:
  std::string Describe() const override { return "find the path to"; }
  std::string DescribeWait() const override { return "there is no link yet"; }

  Path path_;
};

}  // namespace tensorferry
