#include "python/native/calls.h"

#include <limits>

#include "python/native/objects.h"
#include "tensorferry/errors.h"

namespace tensorferry::python {
namespace {

nb::handle error_types;
thread_local BackgroundCall* background_call = nullptr;

}  // namespace

void SetErrorTypes(DictOf<nb::handle> types) { error_types = types.release(); }

nb::handle InvalidArgumentType() {
  return PyDict_GetItem(error_types.ptr(), Interned<"INVALID_ARGUMENT">());
}

// Runs no Python code, because that could give up the GIL: see ParkingAtExit for why that matters.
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

BackgroundCall* BackgroundCall::Current() { return background_call; }

void BackgroundCall::Enter() { background_call = this; }

void BackgroundCall::Exit() {
  background_call = nullptr;
  SetUnderWay();
}

void BackgroundCall::Cancel() {
  WithoutGil([&] { cancel_.request_stop(); });
}

void BackgroundCall::AwaitUnderWay() const {
  WaitInSlices(std::numeric_limits<double>::infinity(), [&](absl::Duration slice) {
    return under_way_.WaitForNotificationWithTimeout(slice);
  });
}

void BackgroundCall::SetUnderWay() {
  if (!under_way_.HasBeenNotified()) under_way_.Notify();
}

void CheckSignals() {
  RunSignalHandlers();
  if (background_call != nullptr && background_call->cancelled().stop_requested()) {
    Check(absl::CancelledError("the call was cancelled"));
  }
}

void RunWithoutGil(absl::FunctionRef<void()> work) {
  if (background_call != nullptr) background_call->SetUnderWay();
  PyThreadState* state = PyEval_SaveThread();
  work();
  ParkingAtExit([&] {
    PyEval_RestoreThread(state);
    return true;
  });
}

bool WaitInSlices(double seconds, absl::FunctionRef<bool(absl::Duration)> wait) {
  for (absl::Duration left = absl::Seconds(seconds);; left -= kSignalCheck) {
    if (WithoutGil([&] { return wait(std::min(left, kSignalCheck)); })) return true;
    if (left <= kSignalCheck) return false;
    CheckSignals();
  }
}

}  // namespace tensorferry::python
