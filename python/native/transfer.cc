#include "python/native/transfer.h"

#include "base/status.h"
#include "python/native/events.h"

namespace tensorferry::python {

void Transfer::Announce(uint64_t token) const {
  future_->OnDone([token] { PostDone(token); });
}

void Transfer::CheckArguments() const {
  if (!done()) return;
  if (const absl::Status status = future_->Wait(absl::ZeroDuration()); IsWrongArgument(status)) {
    Check(status);
  }
}

bool Transfer::Wait(double seconds) const {
  for (absl::Duration left = absl::Seconds(seconds); !done(); left -= kSignalCheck) {
    WithoutGil([&] { future_->Wait(std::min(left, kSignalCheck)).IgnoreError(); });
    if (done() || left <= kSignalCheck) break;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return done();
}

nb::object Transfer::Result() {
  const nb::object views = std::move(views_);
  const nb::object session = std::move(session_);
  return future_->Result(views);
}

void BindTransfer(nb::module_& module) {
  nb::class_<Transfer>(module, "Transfer")
      .def("done", &Transfer::done)
      .def("cancel", &Transfer::Cancel)
      .def("hold", &Transfer::Hold)
      .def("announce", &Transfer::Announce)
      .def("check_arguments", &Transfer::CheckArguments)
      .def("wait", &Transfer::Wait)
      .def("result", &Transfer::Result);
}

}  // namespace tensorferry::python
