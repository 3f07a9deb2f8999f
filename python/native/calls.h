// How native calls block, time out and fail in Python. Call all of these with the GIL held.
#pragma once

#include <functional>
#include <future>
#include <stop_token>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"

#include "python/native/types.h"
#include "tensorferry/options.h"

namespace tensorferry::python {

// How often a blocked call looks for Ctrl-C.
inline constexpr absl::Duration kSignalCheck = absl::Milliseconds(100);

// Takes the package's exception classes, by the name of their status code.
void SetErrorTypes(DictOf<nb::handle> types);

nb::handle InvalidArgumentType();

// Raises the exception that stands for `status`, unless it is OK.
void Check(const absl::Status& status);

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}
inline void Checked(const absl::Status& status) { Check(status); }

// What Ctrl-C is to the main thread, this is to a thread of _sessions/background.py.
class BackgroundCall {
 public:
  // That of this thread, or null.
  static BackgroundCall* Current();

  // The call's thread makes its native calls between these.
  void Enter();
  void Exit();

  // Makes its waits, now and later, end with CANCELLED.
  void Cancel();
  std::stop_token cancelled() const { return cancel_.get_token(); }

  // Returns once the call has first given up the GIL, or has ended. By then it has read its
  // arguments.
  void AwaitUnderWay() const;
  void SetUnderWay();
  bool is_under_way() const { return under_way_.HasBeenNotified(); }

 private:
  std::stop_source cancel_;
  absl::Notification under_way_;
};

void RunWithoutGil(absl::FunctionRef<void()> work);

// Returns work(), which runs with the GIL released and must not throw.
template <typename Work>
auto WithoutGil(Work work) {
  if constexpr (std::is_void_v<decltype(work())>) {
    RunWithoutGil(work);
  } else {
    std::optional<decltype(work())> result;
    RunWithoutGil([&] { result.emplace(work()); });
    return *std::move(result);  // NOLINT(bugprone-unchecked-optional-access)
  }
}

// Runs Python's signal handlers, and raises what they raise.
inline void RunSignalHandlers() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// The same, and raises Cancelled if this thread's BackgroundCall is.
void CheckSignals();

// Calls wait(a short time) without the GIL until it returns true or `seconds` have passed, and
// returns its last answer. In between, it calls CheckSignals.
bool WaitInSlices(double seconds, absl::FunctionRef<bool(absl::Duration)> wait);

// Runs call(stop_token) on another thread, so that this one can run Python's signal handlers. If
// one raises, the call is cancelled. A BackgroundCall has no signals, and makes the call itself.
template <typename Call>
auto Interruptibly(Call call) {
  if (const BackgroundCall* background = BackgroundCall::Current()) {
    auto result = std::async(std::launch::deferred, call, background->cancelled());
    WithoutGil([&] { result.wait(); });
    return result.get();
  }
  std::stop_source interrupt;
  auto result = std::async(std::launch::async, call, interrupt.get_token());
  const auto ready = [&] {
    return result.wait_for(absl::ToChronoMilliseconds(kSignalCheck)) == std::future_status::ready;
  };
  while (!WithoutGil(ready)) {
    if (PyErr_CheckSignals() == 0) continue;
    WithoutGil([&] {
      interrupt.request_stop();
      std::ignore = result.get();
    });
    throw nb::python_error();
  }
  return result.get();
}

// Calls a blocking method whose last parameter is CallOptions, so that Ctrl-C cancels it. Returns
// its value or raises its error.
template <typename Object, typename Method, typename... Arguments>
auto CallBlocking(Seconds timeout, Object& object, Method method, const Arguments&... arguments) {
  return Checked(Interruptibly([&](const std::stop_token& cancel) {
    return std::invoke(method, object, arguments..., CallOptions{Timeout(timeout), cancel});
  }));
}

}  // namespace tensorferry::python
