#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "base/status.h"
#include "dataplane/backends/ucx/worker.h"

namespace tensorferry {

// Makes UCP workers for a factory's connections, which own them.
class UcxWorkerSource {
 public:
  explicit UcxWorkerSource(ProgressEngine& engine) : engine_(engine) {}

  absl::StatusOr<std::shared_ptr<UcxWorker>> Private(const std::shared_ptr<UcxContext>& context) {
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, UcxWorker::Create(engine_, context));
    std::erase_if(made_, std::mem_fn(&std::weak_ptr<UcxWorker>::expired));
    made_.push_back(worker);
    return worker;
  }

  // The one that the context's other connections use, if any is left.
  absl::StatusOr<std::shared_ptr<UcxWorker>> Shared(const std::shared_ptr<UcxContext>& context) {
    std::shared_ptr<UcxWorker> last = made_.empty() ? nullptr : made_.back().lock();
    if (last != nullptr && last->context() == context) return last;
    return Private(context);
  }

  bool idle() const {
    return std::all_of(made_.begin(), made_.end(), std::mem_fn(&std::weak_ptr<UcxWorker>::expired));
  }

 private:
  ProgressEngine& engine_;
  std::vector<std::weak_ptr<UcxWorker>> made_;
};

}  // namespace tensorferry
