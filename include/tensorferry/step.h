// Running a session's graph. A step that fails is aborted on every worker, and reports the first
// real error.
#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/future.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// What a step does. Only the nodes that it needs are run.
struct StepSpec {
  std::vector<std::string> feeds = {};    // Tensors that the caller gives.
  std::vector<std::string> fetches = {};  // Tensors that it gets.
  std::vector<std::string> targets = {};  // Nodes that run for their effect.
};

struct StepOptions {
  // A destination for each fetch. Unset: they are allocated.
  std::vector<TensorView> out = {};
  std::string device = {};  // Where to allocate. Unset: in host memory.
  std::optional<absl::Duration> timeout = {};
  void* stream = nullptr;  // As in SendOptions.
};

// In the order of the fetches; none if they went into `out`.
using Fetches = std::vector<Tensor>;

struct CallableOptions {
  int max_in_flight = 16;  // Further steps wait at the caller, which bounds the workers' memory.
  std::optional<absl::Duration> timeout = {};
  std::stop_token cancel = {};
};

// A step whose parts are registered with their workers. Any thread may call it.
class TENSORFERRY_API Callable {
 public:
  Callable(Callable&&) noexcept;
  Callable& operator=(Callable&&) noexcept;
  ~Callable();

  // Completes once every worker's part has ended and the fetches are in place. `feeds` are in the
  // spec's order, and like `out` are the library's until the future is done. It makes no RPC.
  Future<Fetches> Run(const std::vector<TensorView>& feeds = {},
                      const StepOptions& options = {}) const;
  // Lets the workers forget the step once its runs have ended. Dropping the callable does so too.
  void Release();
  // The graph as it was pruned, placed and cut, for Graphviz.
  std::string ToDot() const;

 private:
  friend class Session;
  friend class PartialRun;
  class Impl;
  explicit Callable(std::shared_ptr<Impl> impl);

  std::shared_ptr<Impl> impl_;
};

// One step that is fed and fetched a part at a time. Dropping it early aborts the step.
class TENSORFERRY_API PartialRun {
 public:
  PartialRun(PartialRun&&) noexcept;
  PartialRun& operator=(PartialRun&&) noexcept;
  ~PartialRun();

  // Each of the spec's feeds and fetches is named in one call, and a fetch no earlier than the
  // feeds that it needs. The call that names the last of them also waits for the targets.
  absl::StatusOr<Fetches> Run(const TensorGroup& feeds, const std::vector<std::string>& fetches,
                              const StepOptions& options = {}, const std::stop_token& cancel = {});
  // Aborts the step, unless it is over. Any thread may call it.
  void Cancel();

 private:
  friend class Session;
  class Impl;
  explicit PartialRun(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
