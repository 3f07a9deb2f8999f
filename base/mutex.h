// Locks that Clang's -Wthread-safety can check. They wrap the standard ones because the thread
// sanitizer cannot see into a prebuilt Abseil's.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace tensorferry {

class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }

 private:
  friend class CondVar;
  std::mutex mutex_;
};

// Holds a mutex to the end of its scope.
class ABSL_SCOPED_LOCKABLE [[nodiscard]] MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {}  // NOLINT(modernize-use-equals-default)

  void Unlock() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }
  void Relock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock_.lock(); }

 private:
  std::unique_lock<Mutex> lock_;
};

// A condition variable. A predicate that reads guarded state is annotated like any function:
// `[&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return done_; }`.
class CondVar {
 public:
  void NotifyOne() { changed_.notify_one(); }
  void NotifyAll() { changed_.notify_all(); }

  template <typename Predicate>
  void Wait(Mutex& mutex, Predicate ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Adopted held(mutex.mutex_);
    changed_.wait(held.lock, ready);
  }

  // Returns `ready()`.
  template <typename Predicate>
  bool WaitUntil(Mutex& mutex, std::chrono::steady_clock::time_point deadline, Predicate ready)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Adopted held(mutex.mutex_);
    return changed_.wait_until(held.lock, deadline, ready);
  }

 private:
  // The caller's hold on the mutex, in the form that std::condition_variable takes.
  struct Adopted {
    explicit Adopted(std::mutex& mutex) : lock(mutex, std::adopt_lock) {}
    ~Adopted() { lock.release(); }
    std::unique_lock<std::mutex> lock;
  };

  std::condition_variable changed_;
};

}  // namespace tensorferry
