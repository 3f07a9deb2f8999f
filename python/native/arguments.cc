#include "python/native/arguments.h"

#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/objects.h"

namespace tensorferry::python {
namespace {

nb::str CheckText(nb::handle value, const char* what) {
  if (!nb::isinstance<nb::str>(value)) {
    Raise(PyExc_TypeError, "%s must be a str, not %R", what, value.ptr());
  }
  return nb::borrow<nb::str>(value);
}

nb::int_ WholeOf(nb::handle value, const char* what) {
  PyObject* number = ParkingAtExit([&] { return PyNumber_Index(value.ptr()); });
  if (number != nullptr) return nb::steal<nb::int_>(number);
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
  PyErr_Clear();
  Raise(PyExc_TypeError, "%s must be a whole number, not %R", what, value.ptr());
}

bool IsTimedelta(nb::handle value) {
  const nb::handle datetime = ImportedModule<"datetime">();
  return datetime.is_valid() && IsA(value, Get<"timedelta">(datetime));
}

}  // namespace

std::string_view TextOf(nb::handle value, const char* what) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(CheckText(value, what).ptr(), &size);
  if (text != nullptr) return {text, static_cast<size_t>(size)};
  PyErr_Clear();
  Raise(PyExc_TypeError, "%s must be text that UTF-8 can hold, not %R", what, value.ptr());
}

int64_t Int64Of(nb::handle value, const char* what) {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(WholeOf(value, what).ptr(), &overflow);
  if (overflow != 0) Raise(InvalidArgumentType(), "%s does not fit in 64 bits", what);
  return number;
}

Seconds SecondsOf(Anything timeout) {
  if (!timeout) return std::nullopt;
  PyObject* given = timeout->ptr();
  const bool is_number = PyFloat_CheckExact(given) || PyLong_CheckExact(given);
  const nb::object number = !is_number && IsTimedelta(given)
                                ? Ask<"total_seconds">(given)
                                : ResultOf([&] { return PyNumber_Float(given); });
  if (const auto seconds = nb::cast<double>(number); seconds >= 0) return seconds;
  Raise(InvalidArgumentType(), "a time must be 0 or more seconds, or math.inf, not %R", given);
}

void BindArguments(nb::module_& module) {
  module.def("text",
             [](Anything value, const char* what) { return CheckText(OrNone(value), what); });
  module.def("whole",
             [](Anything value, const char* what) { return WholeOf(OrNone(value), what); });
  module.def("int64",
             [](Anything value, const char* what) { return Int64Of(OrNone(value), what); });
  module.def("seconds", &SecondsOf);
}

}  // namespace tensorferry::python
