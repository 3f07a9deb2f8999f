// Asking Python's objects, which may run any Python code. Call all of these with the GIL held.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/cleanup/cleanup.h"

#include "python/native/types.h"

namespace tensorferry::python {

// Returns call(), which may give up the GIL and ask for it again. An exiting interpreter then ends
// a daemon thread by unwinding it, which would run destructors that need the GIL. The thread waits
// here for the process to end instead.
template <typename Call>
auto ParkingAtExit(Call call) {
  absl::Cleanup park = [] {
    while (true) pause();
  };
  const auto result = call();
  std::move(park).Cancel();
  return result;
}

// Takes the new reference that call() returns, or raises what it has raised.
template <typename Call>
nb::object ResultOf(Call call) {
  PyObject* result = ParkingAtExit(call);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

template <size_t kSize>
struct Literal {
  // NOLINTNEXTLINE(google-explicit-constructor, *-avoid-c-arrays)
  constexpr Literal(const char (&given)[kSize]) { std::copy_n(given, kSize, text.data()); }
  std::array<char, kSize> text = {};
};

// Looking a name up is quickest if it is interned.
template <Literal kName>
PyObject* Interned() {
  static PyObject* const kText = PyUnicode_InternFromString(kName.text.data());
  return kText;
}

// object.kName
template <Literal kName>
nb::object Get(nb::handle object) {
  return ResultOf([&] { return PyObject_GetAttr(object.ptr(), Interned<kName>()); });
}

template <Literal kName>
bool Has(nb::handle object) {
  return ParkingAtExit([&] { return PyObject_HasAttr(object.ptr(), Interned<kName>()); }) != 0;
}

// object.kName(arguments...)
template <Literal kName, typename... Arguments>
nb::object Ask(nb::handle object, const Arguments&... arguments) {
  const std::array all = {object.ptr(), arguments.ptr()...};
  return ResultOf([&] {
    return PyObject_VectorcallMethod(Interned<kName>(), all.data(), all.size(), nullptr);
  });
}

// function(arguments...)
template <typename... Arguments>
nb::object Invoke(nb::handle function, const Arguments&... arguments) {
  const std::array<PyObject*, sizeof...(arguments)> all = {arguments.ptr()...};
  return ResultOf(
      [&] { return PyObject_Vectorcall(function.ptr(), all.data(), all.size(), nullptr); });
}

inline bool IsTrue(nb::handle flag) { return flag.ptr() == Py_True; }

inline bool IsA(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

// Null unless the program has imported it.
template <Literal kName>
nb::handle ImportedModule() {
  return PyDict_GetItem(PyImport_GetModuleDict(), Interned<kName>());
}

// `format` is PyUnicode_FromFormat's.
template <typename... Arguments>
[[noreturn]] void Raise(nb::handle type, const char* format, Arguments... arguments) {
  ParkingAtExit([&] { return PyErr_Format(type.ptr(), format, arguments...); });
  throw nb::python_error();
}

}  // namespace tensorferry::python
