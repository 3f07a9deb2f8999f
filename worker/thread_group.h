#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>
#include <list>
#include <thread>

#include "base/exhaustion.h"
#include "base/mutex.h"
#include "base/status.h"

namespace tensorferry {

// Runs each blocking task on a thread of its own. Any thread but those may call it.
class ThreadGroup {
 public:
  absl::Status Start(const char* name, std::function<void()> task) {
    const MutexLock lock(mutex_);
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

  // Waits for the tasks, which must have been told to end.
  void Join() {
    std::list<Entry> ending;  // Its destructor joins them, after the lock is released.
    const MutexLock lock(mutex_);
    ending.swap(entries_);
  }

 private:
  struct Entry {
    std::atomic<bool> ended = false;
    std::jthread thread;
  };

  Mutex mutex_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
