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

  // An error if no UCX back end can be used, or UCX_TLS leaves out all of `names`.
  static absl::Status CheckUsable(const std::vector<std::string>& names, std::string_view shown);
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
  // The one that the context's other connections use, if any is left.
  absl::StatusOr<std::shared_ptr<UcxWorker>> SharedWorker(
      const std::shared_ptr<UcxContext>& context) REQUIRES_ENGINE;

  const ConnectionTuning tuning_;

 private:
  ProgressEngine& engine_;
  std::vector<std::weak_ptr<UcxWorker>> workers_;
};

}  // namespace tensorferry
