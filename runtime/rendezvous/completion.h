#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/system.h"
#include "dataplane/engine/progress_engine.h"
#include "tensorferry/future.h"

namespace tensorferry {

// The state behind a Future, shared by the future and the work in progress. The outcome is set
// once, under the engine lock. Any thread may wait for it.
class Completion : public internal::FutureState {
 public:
  explicit Completion(std::shared_ptr<ProgressEngine> engine) : engine_(std::move(engine)) {}

  bool done() const override { return latch_.is_open() || fork_guard_.forked(); }
  absl::Status Wait(absl::Duration timeout) override;
  void Cancel() override;
  void OnDone(std::function<void()> callback) override;
  // Valid once done().
  const absl::Status& status() const { return status_; }

  // Ends the work with `status` once its buffers are free. A peer that is involved gets `for_peer`.
  virtual void Interrupt(const absl::Status& status, const absl::Status& for_peer)
      REQUIRES_ENGINE = 0;
  // Sets the library's one continuation. It is deferred, so it runs under the engine lock but not
  // inside the call that finished the work.
  void Then(ProgressEngine::Closure next) REQUIRES_ENGINE;

 protected:
  ProgressEngine& engine() const { return *engine_; }
  void Conclude(absl::Status status) REQUIRES_ENGINE;
  // For work that could not begin. Needs no lock if no other thread has this object yet.
  void ConcludeRefused(absl::Status status) ABSL_NO_THREAD_SAFETY_ANALYSIS;

 private:
  const std::shared_ptr<ProgressEngine> engine_;
  const ForkGuard fork_guard_;
  ProgressEngine::Latch latch_;
  absl::Status status_;
  std::vector<std::function<void()>> callbacks_ GUARDED_BY_ENGINE;
  ProgressEngine::Closure next_ GUARDED_BY_ENGINE;
};

// A completion that only delivers a value. It uses no buffer, so an interrupt ends it at once.
template <typename T>
class Signal : public Completion {
 public:
  using Completion::Completion;

  const T& value() const { return value_; }
  void Raise(T value) REQUIRES_ENGINE {
    if (done()) return;
    value_ = std::move(value);
    Conclude(absl::OkStatus());
  }
  void Interrupt(const absl::Status& status, const absl::Status&) override REQUIRES_ENGINE {
    if (!done()) Conclude(status);
  }

 private:
  T value_ = {};
};

}  // namespace tensorferry
