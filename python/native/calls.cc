#include "python/native/calls.h"

#include <unistd.h>

#include "absl/cleanup/cleanup.h"

#include "tensorferry/errors.h"

namespace tensorferry::python {

nb::str Text(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("tensorferry._errors")
          .attr("from_status")(Text(absl::StatusCodeToString(status.code())),
                               Text({status.message().data(), status.message().size()}),
                               MayHaveArrived(status), Text(EndOfStreamSource(status)));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void WithoutGil(absl::FunctionRef<void()> work) {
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

}  // namespace tensorferry::python
