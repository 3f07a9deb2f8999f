#pragma once

#include <memory>
#include <span>
#include <vector>

#include "api/session_ref.h"
#include "graph/executor/step.h"
#include "tensorferry/step.h"

namespace tensorferry {

// Keeps a step's parts registered for as long as it lives.
class Callable::Impl {
 public:
  static absl::StatusOr<std::shared_ptr<Impl>> Make(const SessionAnchor& anchor,
                                                    const std::string& caller_name,
                                                    const StepSpec& spec,
                                                    const CallableOptions& options,
                                                    v1::PlanStepRequest::Purpose purpose);
  Impl(SessionAnchor anchor, std::shared_ptr<RegisteredStep> registered);
  ~Impl() { Release(); }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  Future<Fetches> Run(std::span<const TensorView> feeds, const StepOptions& options) const;
  void Release() const;
  bool IsCurrent() const;

  const SessionAnchor anchor;
  const std::shared_ptr<RegisteredStep> registered;

 private:
  absl::Status Register(const std::string& caller_name, const WaitLimit& wait_limit) const;

  std::vector<int> every_feed_;
  std::vector<int> every_fetch_;
};

}  // namespace tensorferry
