#include "python/native/transfer.h"

#include "base/status.h"
#include "python/native/bindings.h"

namespace tensorferry::python {

void Transfer::PostWhenDone(uint64_t token) const {
  future_->OnDone([token] { PostDone(token); });
}

void Transfer::CheckArguments() const {
  if (!done()) return;
  if (const absl::Status status = future_->Wait(absl::ZeroDuration()); IsWrongArgument(status)) {
    Check(status);
  }
}

bool Transfer::Wait(double seconds) const {
  return done() || WaitInSlices(seconds, [&](absl::Duration slice) {
           future_->Wait(slice).IgnoreError();
           return done();
         });
}

nb::any Transfer::Result() {
  const nb::object views = std::move(views_);
  const nb::object session = std::move(session_);
  return nb::borrow<nb::any>(future_->Result(views));
}

void BindTransfer(nb::module_& module) {
  nb::class_<Transfer>(module, "Transfer")
      .def("done", &Transfer::done)
      .def("cancel", &Transfer::Cancel)
      .def("keep_alive", &Transfer::KeepAlive)
      .def("post_when_done", &Transfer::PostWhenDone)
      .def("check_arguments", &Transfer::CheckArguments)
      .def("wait", &Transfer::Wait)
      .def("result", &Transfer::Result);
}

}  // namespace tensorferry::python
