#include "python/native/filling.h"

#include <array>

#include "python/native/calls.h"
#include "python/native/objects.h"

namespace tensorferry::python {
namespace {

// From _tensors/destination.py.
struct FillHooks {
  nb::handle fill;
  nb::handle misfit;
} fill_hooks;

int TraverseFilling(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Filling>(self)->out().ptr());
  return 0;
}

}  // namespace

void Filling::SetMessage(const Future<Message>& receive, std::string structure) {
  receive_ = &receive;
  structure_ = std::move(structure);
}

void Filling::Fill() const {
  if (structure_.empty() && nb::isinstance<nb::dict>(out_)) return;
  try {
    Invoke(fill_hooks.fill, out_, ToBytes(structure_));
  } catch (const nb::python_error& error) {
    if (!error.matches(fill_hooks.misfit)) throw;
    auto& session = nb::cast<Session&>(session_);
    const absl::Status status = WithoutGil([&] { return session.Unreceive(*receive_); });
    Raise(InvalidArgumentType(), "%S; the message %s%U", error.value().ptr(),
          status.ok() ? "can still be received" : "is lost: ",
          Text(std::string(status.message())).ptr());
  }
}

void BindFilling(nb::module_& module) {
  static const std::array kSlots = {
      PyType_Slot{Py_tp_traverse, reinterpret_cast<void*>(&TraverseFilling)}, PyType_Slot{}};
  nb::class_<Filling>(module, "Filling", nb::type_slots(kSlots.data()))
      .def("__call__", &Filling::Fill);
  nb::class_<Filling::Views>(module, "FillingViews");  // NOLINT(bugprone-unused-raii)
  module.def("set_fill_hooks", [](nb::object fill, nb::object misfit) {
    fill_hooks = {fill.release(), misfit.release()};
  });
}

}  // namespace tensorferry::python
