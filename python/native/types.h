// nanobind, its converters, and the Python types that the bindings take.
//
// The build generates _core.pyi from the bindings' C++ signatures, and mypy checks the package
// against it. So a binding takes an nb::typed rather than a bare nb::dict or nb::list, and returns
// standard tuples and vectors. Arguments have no names, because nanobind calls such functions
// fastest.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <type_traits>

#include "absl/time/time.h"

namespace tensorferry::python {

namespace nb = nanobind;

using Strings = std::vector<std::string>;
using Seconds = std::optional<double>;  // None leaves the default timeout.
// nanobind refuses None for a bare handle.
using Anything = std::optional<nb::handle>;
using IntTuple = nb::typed<nb::tuple, int64_t, nb::ellipsis>;
template <typename T>
using ListOf = nb::typed<nb::list, T>;
template <typename T>
using DictOf = nb::typed<nb::dict, nb::str, T>;

inline nb::handle OrNone(Anything value) { return value.value_or(nb::handle(Py_None)); }
inline nb::object ObjectOf(Anything value) { return value ? nb::borrow(*value) : nb::object(); }

// For text that came from a peer, which need not be UTF-8.
inline nb::str Text(std::string_view text) {
  return nb::steal<nb::str>(
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size follows.
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

inline nb::bytes ToBytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }
inline std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline std::optional<absl::Duration> Timeout(Seconds seconds) {
  return seconds ? std::optional(absl::Seconds(*seconds)) : std::nullopt;
}

// Python passes a CUDA stream as an int.
inline void* Stream(uintptr_t handle) {
  return reinterpret_cast<void*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

// The list of convert(item) for each item.
template <typename Item, typename Convert>
auto Map(const std::vector<Item>& items, Convert convert) {
  std::vector<std::invoke_result_t<Convert, const Item&>> converted;
  converted.reserve(items.size());
  for (const Item& item : items) converted.push_back(convert(item));
  return converted;
}

}  // namespace tensorferry::python
