// Lets one thread drive several flows, each written as a plain loop.
#pragma once

#include <coroutine>
#include <thread>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "tensorferry/future.h"

namespace tensorferry::bench {

// A coroutine that does `co_yield future` before it waits for that future. It is resumed once the
// future is done.
class Coroutine {
 public:
  // NOLINTBEGIN(readability-*): the language fixes these names.
  struct promise_type {
    Coroutine get_return_object() { return Coroutine(Handle::from_promise(*this)); }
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

  Coroutine(Coroutine&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Coroutine& operator=(Coroutine&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }

  // Runs them on the calling thread until all have ended, or one throws.
  static void RunAll(std::vector<Coroutine> coroutines) {
    using namespace std::chrono_literals;
    for (Instant last_progress = Now(); coroutines.size() > 1;) {
      bool any = false;
      for (const Coroutine& coroutine : coroutines) any |= coroutine.ResumeIfReady();
      if (any) {
        std::erase_if(coroutines,
                      [](const Coroutine& coroutine) { return coroutine.handle_.done(); });
        last_progress = Now();
        continue;
      }
      // Waiting on any future drives all transfers. A long wait would add to the others' latency.
      const promise_type& first = coroutines[0].handle_.promise();
      first.wait(first.future, absl::ZeroDuration());
      if (Now() - last_progress > 15us) std::this_thread::yield();
    }
    // The last one delays no other, so it is resumed at once and blocks in its own waits.
    while (!coroutines.empty() && !coroutines[0].handle_.done()) coroutines[0].handle_.resume();
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Coroutine(Handle handle) : handle_(handle) {}

  bool ResumeIfReady() const {
    const promise_type& promise = handle_.promise();
    if (!promise.is_done(promise.future)) return false;
    handle_.resume();
    return true;
  }

  Handle handle_;
};

}  // namespace tensorferry::bench
