#pragma once

#include <memory>
#include <span>
#include <vector>

#include "api/session_impl.h"
#include "graph/executor/step.h"
#include "tensorferry/step.h"

namespace tensorferry {

// Keeps a step's parts registered with their workers for as long as it lives. A Callable or a
// PartialRun owns it, and Session::Impl::RegisterStep makes it. Any thread may call it.
class Callable::Impl {
 public:
  Impl(SessionRef ref, std::shared_ptr<RegisteredStep> registered);
  ~Impl() { Release(); }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  absl::Status Register(const std::string& caller_name, const WaitLimit& wait_limit) const;
  Future<Fetches> Run(std::span<const TensorView> feeds, const StepOptions& options) const;
  void Release() const;
  bool IsCurrent() const;

  const SessionRef ref;
  const std::shared_ptr<RegisteredStep> registered;

 private:
  std::vector<int> every_feed_;
  std::vector<int> every_fetch_;
};

}  // namespace tensorferry
