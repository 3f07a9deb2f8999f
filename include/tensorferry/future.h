#pragma once

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"

namespace tensorferry {

class Session;

namespace internal {

class TENSORFERRY_API FutureState {
 public:
  virtual ~FutureState() = default;
  virtual bool done() const = 0;
  virtual absl::Status Wait(absl::Duration timeout) = 0;
  virtual void Cancel() = 0;
  virtual void OnDone(std::function<void()> callback) = 0;
};

}  // namespace internal

// The outcome of an asynchronous call. Once it is done, whatever its status, the library no longer
// touches the call's buffers. Dropping an unfinished future cancels it and waits until it is done.
// Any thread may call its methods.
template <typename T>
class [[nodiscard]] Future {
 public:
  using Result = std::conditional_t<std::is_void_v<T>, absl::Status, absl::StatusOr<T>>;

  Future() = default;
  explicit Future(std::shared_ptr<internal::FutureState> state, const T* value = nullptr)
      : state_(std::move(state)), value_(value) {}
  Future(Future&& other) noexcept = default;
  Future& operator=(Future&& other) noexcept {
    Future old(std::move(other));
    std::swap(state_, old.state_);
    std::swap(value_, old.value_);
    return *this;
  }
  ~Future() {
    if (done()) return;
    state_->Cancel();
    state_->Wait(absl::InfiniteDuration()).IgnoreError();
  }

  bool done() const { return state_ == nullptr || state_->done(); }

  // Returns the outcome, as often as asked. `timeout` ends only this wait, with a DEADLINE_EXCEEDED
  // for which IsStillPending (errors.h) is true: the transfer goes on, and its buffers are in use.
  Result Wait(absl::Duration timeout = absl::InfiniteDuration()) const {
    if (state_ == nullptr) return absl::FailedPreconditionError("this future is empty");
    absl::Status status = state_->Wait(timeout);
    if constexpr (!std::is_void_v<T>) {
      if (status.ok()) return *value_;
    }
    return status;
  }

  // Asks an unfinished transfer to end as CANCELLED. Its buffers are still in use until done().
  void Cancel() const {
    if (state_ != nullptr) state_->Cancel();
  }

  // If the future is done, runs `callback` at once on this thread. Otherwise the worker's one
  // callback thread, "ferry-callback", runs it, in the order in which futures finish. A slow
  // callback delays only that worker's other callbacks. A callback may wait for a future, stop its
  // worker, or own the last reference to it.
  void OnDone(std::function<void()> callback) const {
    state_ != nullptr ? state_->OnDone(std::move(callback)) : callback();
  }

 private:
  friend class Session;

  std::shared_ptr<internal::FutureState> state_;
  const T* value_ = nullptr;  // Owned by state_.
};

}  // namespace tensorferry
