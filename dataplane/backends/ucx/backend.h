#pragma once

#include <memory>
#include <vector>

#include "dataplane/backends/ucx/connection.h"
#include "dataplane/transport/backend.h"

namespace tensorferry {

// What the back ends on UCX share. Each has a UCP context with its own transport and no other, so
// the path in use is never a guess.
class UcxBackend : public TransportBackend {
 public:
  // What two ends must agree on.
  struct Description {
    UcxVersion version;
    uint64_t segment = 0;
  };

  // An error if no UCX back end can be used, or else `allowed`: what UCX_TLS says of this one.
  static absl::Status CheckUsable(const absl::Status& allowed);
  // Such as "UCX 1.13.1".
  static std::string Library();

  UcxBackend(ProgressEngine& engine, const ConnectionTuning& tuning)
      : tuning_(tuning), engine_(engine) {}

  std::string Describe() const override;
  absl::Status CanReach(const LinkEndInfo& ours, const LinkEndInfo& theirs) const override;
  bool idle() const override;

 protected:
  // Whether even two UCX versions that work together over a network must be the same.
  virtual bool needs_same_version() const { return false; }

  // Connections own their UCP worker.
  absl::StatusOr<std::shared_ptr<UcxWorker>> NewWorker(const std::shared_ptr<UcxContext>& context)
      REQUIRES_ENGINE;
  // One that the context's other connections use, if any is left that can connect to `peer`.
  absl::StatusOr<std::shared_ptr<UcxWorker>> SharedWorker(
      const std::shared_ptr<UcxContext>& context, const std::string& peer = {}) REQUIRES_ENGINE;

  const ConnectionTuning tuning_;
  ProgressEngine& engine_;

 private:
  std::vector<std::weak_ptr<UcxWorker>> workers_;
};

}  // namespace tensorferry
