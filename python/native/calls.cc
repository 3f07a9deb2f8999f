#include "python/native/calls.h"

#include <unistd.h>

#include "absl/cleanup/cleanup.h"

#include "tensorferry/errors.h"

namespace tensorferry::python {
namespace {

nb::handle error_types;

}  // namespace

void SetErrorTypes(DictOf<nb::handle> types) { error_types = types.release(); }

// Runs no Python code, because that could give up the GIL: see RunWithoutGil for why that matters.
void Check(const absl::Status& status) {
  if (status.ok()) return;
  const auto types = nb::borrow<nb::dict>(error_types);
  const nb::str code = Text(absl::StatusCodeToString(status.code()));
  const bool has_type = types.contains(code) && absl::IsOutOfRange(status) == IsEndOfStream(status);
  const nb::object type = types[has_type ? code : nb::str("UNKNOWN")];
  const nb::object error = type(Text({status.message().data(), status.message().size()}));
  error.attr("code") = code;
  error.attr("may_have_arrived") = MayHaveArrived(status);
  if (IsEndOfStream(status)) error.attr("source") = Text(EndOfStreamSource(status));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void RunWithoutGil(absl::FunctionRef<void()> work) {
  PyThreadState* state = PyEval_SaveThread();
  work();
  // An exiting interpreter ends a daemon thread that asks for the GIL by unwinding it, which would
  // run destructors that need the GIL. The thread waits here for the process to end instead.
  absl::Cleanup park = [] {
    while (true) pause();
  };
  PyEval_RestoreThread(state);
  std::move(park).Cancel();
}

bool WaitInSlices(double seconds, absl::FunctionRef<bool(absl::Duration)> wait) {
  for (absl::Duration left = absl::Seconds(seconds);; left -= kSignalCheck) {
    if (WithoutGil([&] { return wait(std::min(left, kSignalCheck)); })) return true;
    if (left <= kSignalCheck) return false;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

}  // namespace tensorferry::python
