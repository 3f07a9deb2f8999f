#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <stop_token>

#include "tensorferry/op.h"

namespace tensorferry {

// Carries a task's elements from its source's thread to its sink's. Nothing stands for the end.
class ElementQueue {
 public:
  absl::Status Push(std::optional<Element> element, const std::stop_token& cancel) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, cancel, [this] { return elements_.size() < kLongest; });
    if (cancel.stop_requested()) return Unwanted();
    elements_.push_back(std::move(element));
    changed_.notify_all();
    return absl::OkStatus();
  }

  // The end can be taken again.
  absl::StatusOr<std::optional<Element>> Pop(const std::stop_token& cancel) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, cancel, [this] { return !elements_.empty(); });
    if (cancel.stop_requested()) return Unwanted();
    std::optional<Element> element = std::move(elements_.front());
    if (element) elements_.pop_front();
    changed_.notify_all();
    return element;
  }

  static absl::Status Unwanted() { return absl::CancelledError("the task is no longer wanted"); }

 private:
  static constexpr size_t kLongest = 2;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::optional<Element>> elements_;
};

}  // namespace tensorferry
