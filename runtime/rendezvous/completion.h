#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/system.h"
#include "dataplane/engine/progress_engine.h"
#include "tensorferry/future.h"

namespace tensorferry {

// What is behind a future: an outcome that is settled once, under the engine's lock.
class Completion : public internal::FutureState {
 public:
  explicit Completion(std::shared_ptr<ProgressEngine> engine) : engine_(std::move(engine)) {}

  // Without the engine's lock.

  bool done() const override { return latch_.is_open() || fork_guard_.forked(); }
  absl::Status Wait(absl::Duration timeout) override;
  void Cancel() override;
  void OnDone(std::function<void()> callback) override;

  // Under the lock.

  // Ends it with `status` once its buffers are free. An end that it has involved learns `for_peer`.
  virtual void Interrupt(const absl::Status& status, const absl::Status& for_peer) = 0;
  // For the library's next step. It runs under the lock, but outside whatever finished this.
  void Then(ProgressEngine::Closure next);
  // Fixed once it is done.
  const absl::Status& status() const { return status_; }

 protected:
  ProgressEngine& engine() const { return *engine_; }
  void Conclude(absl::Status status);

 private:
  const std::shared_ptr<ProgressEngine> engine_;
  const ForkGuard fork_guard_;
  ProgressEngine::Latch latch_;
  absl::Status status_;
  std::vector<std::function<void()>> callbacks_;
  ProgressEngine::Closure next_;
};

// Waits for something that uses no buffer, and so can be given up at any time.
template <typename T>
class Signal : public Completion {
 public:
  using Completion::Completion;

  const T& value() const { return value_; }
  void Raise(T value) {
    if (done()) return;
    value_ = std::move(value);
    Conclude(absl::OkStatus());
  }
  void Interrupt(const absl::Status& status, const absl::Status& /*for_peer*/) override {
    if (!done()) Conclude(status);
  }

 private:
  T value_ = {};
};

}  // namespace tensorferry
