// Lets one thread drive several flows, each written as a plain loop.
#pragma once

#include <coroutine>
#include <thread>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "tensorferry/future.h"

namespace tensorferry::bench {

// A coroutine that yields each future before it waits for it.
class Routine {
 public:
  // NOLINTBEGIN(readability-*): the language fixes these names.
  struct promise_type {
    Routine get_return_object() { return Routine(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }

    template <typename T>
    std::suspend_always yield_value(const Future<T>& awaited) {
      future = &awaited;
      is_done = [](const void* self) { return static_cast<const Future<T>*>(self)->done(); };
      wait = [](const void* self, absl::Duration span) {
        static_cast<const Future<T>*>(self)->Wait(span).IgnoreError();
      };
      return {};
    }

    const void* future = nullptr;
    bool (*is_done)(const void*) = [](const void*) { return true; };
    void (*wait)(const void*, absl::Duration) = nullptr;
  };
  // NOLINTEND(readability-*)

  Routine(Routine&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Routine& operator=(Routine&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Routine() {
    if (handle_) handle_.destroy();
  }

  // Until all have ended, or one throws.
  static void RunAll(std::vector<Routine> routines) {
    using namespace std::chrono_literals;
    for (Instant last_turn = Now(); routines.size() > 1;) {
      bool any = false;
      for (const Routine& routine : routines) any |= routine.ResumeIfReady();
      if (any) {
        std::erase_if(routines, [](const Routine& routine) { return routine.handle_.done(); });
        last_turn = Now();
        continue;
      }
      // A wait for any one future moves them all. A long one would make the others look late.
      const promise_type& first = routines[0].handle_.promise();
      first.wait(first.future, absl::ZeroDuration());
      if (Now() - last_turn > 15us) std::this_thread::yield();
    }
    // Alone, it may block.
    while (!routines.empty() && !routines[0].handle_.done()) routines[0].handle_.resume();
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Routine(Handle handle) : handle_(handle) {}

  bool ResumeIfReady() const {
    const promise_type& promise = handle_.promise();
    if (!promise.is_done(promise.future)) return false;
    handle_.resume();
    return true;
  }

  Handle handle_;
};

}  // namespace tensorferry::bench
