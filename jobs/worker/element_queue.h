#pragma once

#include <condition_variable>
#include <deque>
#include <optional>
#include <stop_token>

#include "base/mutex.h"
#include "tensorferry/op.h"

namespace tensorferry {

// Carries a task's elements from its source's thread to its sink's. nullopt marks the end.
class ElementQueue {
 public:
  absl::Status Push(std::optional<Element> element, const std::stop_token& cancel) {
    const MutexLock lock(mutex_);
    changed_.wait(mutex_, cancel, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return elements_.size() < kCapacity;
    });
    if (cancel.stop_requested()) return Unwanted();
    elements_.push_back(std::move(element));
    changed_.notify_all();
    return absl::OkStatus();
  }

  // The end stays in the queue, so later calls return it too.
  absl::StatusOr<std::optional<Element>> Pop(const std::stop_token& cancel) {
    const MutexLock lock(mutex_);
    changed_.wait(mutex_, cancel,
                  [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !elements_.empty(); });
    if (cancel.stop_requested()) return Unwanted();
    std::optional<Element> element = std::move(elements_.front());
    if (element) elements_.pop_front();
    changed_.notify_all();
    return element;
  }

  static absl::Status Unwanted() { return absl::CancelledError("the task is no longer wanted"); }

 private:
  static constexpr size_t kCapacity = 2;

  Mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::optional<Element>> elements_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
