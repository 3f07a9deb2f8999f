// How native calls block, time out and fail in Python.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <future>
#include <optional>
#include <stop_token>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tensorferry::python {

namespace nb = nanobind;

// How often a blocked call looks for Ctrl-C.
inline constexpr absl::Duration kSignalCheck = absl::Milliseconds(100);

// The exception classes, by status code.
void SetErrorTypes(nb::dict types);

// Raises the exception that stands for `status`, unless it is OK.
void Check(const absl::Status& status);

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// A peer's text need not be UTF-8.
nb::str Text(std::string_view text);

inline std::optional<absl::Duration> Timeout(std::optional<double> seconds) {
  return seconds ? std::optional(absl::Seconds(*seconds)) : std::nullopt;
}

inline void* Stream(uintptr_t handle) {
  return reinterpret_cast<void*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

// `work` must not throw.
void WithoutGil(absl::FunctionRef<void()> work);

// Runs call(stop_token) on another thread, so that this one can run Python's signal handlers. If
// one raises, the call is cancelled.
template <typename Call>
auto Interruptibly(Call call) {
  std::stop_source interrupt;
  auto result = std::async(std::launch::async, call, interrupt.get_token());
  while (true) {
    bool ready = false;
    WithoutGil([&] {
      ready =
          result.wait_for(absl::ToChronoMilliseconds(kSignalCheck)) == std::future_status::ready;
    });
    if (ready) return result.get();
    if (PyErr_CheckSignals() == 0) continue;
    WithoutGil([&] {
      interrupt.request_stop();
      std::ignore = result.get();
    });
    throw nb::python_error();
  }
}

}  // namespace tensorferry::python
