#include "python/native/transfer.h"

#include <array>
#include <limits>

#include "absl/time/clock.h"

#include "base/log.h"
#include "base/status.h"
#include "python/native/bindings.h"
#include "python/native/objects.h"
#include "python/native/viewer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {
namespace {

constexpr double kForever = std::numeric_limits<double>::infinity();

int TraverseTransfer(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<Transfer>(self)->Traverse(visit, arg) : 0;
}

int ClearTransfer(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<Transfer>(self)->Clear();
  return 0;
}

}  // namespace

// Keeps other threads out while one settles the outcome, which may give up the GIL. They seldom
// meet, so the flag that the GIL guards is polled.
class Transfer::Turn {
 public:
  explicit Turn(Transfer& transfer) : taken_(transfer.in_turn_) {
    while (taken_) {
      WithoutGil([] { absl::SleepFor(absl::Microseconds(100)); });
      RunSignalHandlers();
    }
    taken_ = true;
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { taken_ = false; }

 private:
  bool& taken_;
};

void Transfer::Detach(nb::object session, Holds holds) {
  if (future_->done()) {
    const absl::Status status = future_->Wait(absl::ZeroDuration());
    if (IsWrongArgument(status)) Check(status);
  }
  session_ = std::move(session);
  holds_ = std::move(holds);
}

bool Transfer::Done() {
  if (!future_->done()) return false;
  if (receiver_.is_valid() && session_.is_valid() && ending_.then.is_valid()) CompleteReceive();
  ReleaseAll(holds_);
  return true;
}

// Whoever sees a future done may use its `out` at once. So the plain values must be there, and a
// message that does not fit must have been given back from tensors that still hold it.
void Transfer::CompleteReceive() {
  if (seen_ || tried_then_ || !Ok()) return;
  const Turn turn(*this);
  if (seen_ || tried_then_) return;
  try {
    future_->Result(views_);
    Invoke(ending_.then);
    completed_ = true;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;  // Conclude raises any other.
  }
  tried_then_ = true;
}

void Transfer::PostWhenDone(uint64_t token) const {
  future_->OnDone([token] { PostDone(token); });
}

bool Transfer::Wait(double seconds) {
  if (Done()) return true;
  WaitInSlices(seconds, [&](absl::Duration slice) {
    future_->Wait(slice).IgnoreError();
    return future_->done();
  });
  return Done();
}

nb::any Transfer::Value() {
  Wait(kForever);
  RunSignalHandlers();
  const Turn turn(*this);
  seen_ = true;
  if (given_back_) Check(absl::CancelledError("the task that awaited this receive was cancelled"));
  if (!value_.is_valid()) {
    nb::object result = Conclude();
    const auto& [_, convert, out] = ending_;
    if (convert.is_valid()) {
      value_ = out.is_valid() ? Invoke(convert, result, out) : Invoke(convert, result);
    } else if (out.is_valid()) {
      value_ = out;
    } else {
      value_ = std::move(result);
    }
  }
  return nb::borrow<nb::any>(value_);
}

nb::any Transfer::Finish() {
  if (const BackgroundCall* background = BackgroundCall::Current()) {
    WithoutGil([&] {
      const std::stop_callback pass_on(background->cancelled(), [this] { Cancel(); });
      future_->Wait(absl::InfiniteDuration()).IgnoreError();
    });
  }
  try {
    Wait(kForever);
    RunSignalHandlers();
  } catch (const nb::python_error&) {
    receiver_.is_valid() ? Unreceive() : Cancel();
    Wait(kForever);
    throw;
  }
  try {
    nb::any value = Value();
    RunSignalHandlers();
    return value;
  } catch (const nb::python_error& error) {
    // Just as the message came.
    if (receiver_.is_valid() && error.matches(PyExc_KeyboardInterrupt)) Unreceive();
    throw;
  }
}

nb::object Transfer::Conclude() {
  const nb::object views = std::move(views_);
  const nb::object session = std::move(session_);
  ReleaseAll(holds_);
  nb::object result = future_->Result(views);
  if (ending_.then.is_valid() && !completed_) Invoke(ending_.then);
  return result;
}

void Transfer::TakeBack() {
  const Turn turn(*this);
  if (receiver_.is_valid() && !seen_) {
    given_back_ = true;
    Unreceive();
  } else if (!given_back_) {
    Cancel();
  }
  seen_ = true;
}

void Transfer::Unreceive() const {
  auto& session = nb::cast<Session&>(receiver_);
  const Future<Message>& receive = dynamic_cast<const FutureOf<Message>&>(*future_).future;
  const absl::Status status = WithoutGil([&] { return session.Unreceive(receive); });
  if (status.ok()) return;
  Cancel();
  if (absl::IsAborted(status) || absl::IsCancelled(status)) return;  // No receive can follow.
  Log(LogLevel::kWarning, "the message of a cancelled receive may be lost: ", status.message());
}

int Transfer::Traverse(visitproc visit, void* arg) const {
  for (const nb::object* each : {&ending_.then, &ending_.convert, &ending_.out, &value_}) {
    Py_VISIT(each->ptr());
  }
  return 0;
}

void Transfer::Clear() {
  const Ending ending = std::move(ending_);
  const nb::object value = std::move(value_);
}

void BindTransfer(nb::module_& module) {
  static const std::array kSlots = {
      PyType_Slot{Py_tp_traverse, reinterpret_cast<void*>(&TraverseTransfer)},
      PyType_Slot{Py_tp_clear, reinterpret_cast<void*>(&ClearTransfer)}, PyType_Slot{}};
  nb::class_<Transfer>(module, "Transfer", nb::type_slots(kSlots.data()))
      .def("detach",
           [](Transfer& transfer, nb::object session, std::optional<Viewer*> viewer,
              Anything convert, Anything then) {
             transfer.Detach(std::move(session), viewer ? (*viewer)->holds() : Holds());
             transfer.SetEnding({ObjectOf(then), ObjectOf(convert), {}});
           })
      .def("done", &Transfer::Done)
      .def("ok", &Transfer::Ok)
      .def("cancel", &Transfer::Cancel)
      .def("post_when_done", &Transfer::PostWhenDone)
      .def("wait", &Transfer::Wait)
      .def("value", &Transfer::Value)
      .def("finish", &Transfer::Finish)
      .def("conclude", &Transfer::Conclude)
      .def("take_back", &Transfer::TakeBack)
      .def("seen", &Transfer::seen)
      .def("is_wanted", &Transfer::is_wanted);
}

}  // namespace tensorferry::python
