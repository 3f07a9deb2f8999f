#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "base/resources.h"
#include "base/status.h"

namespace tensorferry {

// A thread for each task that blocks. Any thread but these may call it.
class TaskThreads {
 public:
  absl::Status Start(const char* name, std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    entries_.remove_if([](const Entry& entry) { return entry.ended.load(); });
    Entry& entry = entries_.emplace_back();
    absl::Status status = CatchExhaustion([&] {
      entry.thread = std::jthread([&entry, name, task = std::move(task)]() mutable {
        pthread_setname_np(pthread_self(), name);
        std::exchange(task, nullptr)();
        entry.ended = true;
      });
    });
    if (!status.ok()) entries_.pop_back();
    return status;
  }

  // The tasks must have been told to end.
  void Join() {
    std::list<Entry> ending;
    const std::lock_guard lock(mutex_);
    ending.swap(entries_);
  }

 private:
  struct Entry {
    std::atomic<bool> ended = false;
    std::jthread thread;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace tensorferry
