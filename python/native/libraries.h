// NumPy and PyTorch, reached through their Python objects, so that the module links neither. Their
// references are kept for good.
#pragma once

#include <optional>

#include "python/native/types.h"
#include "tensorferry/tensor.h"

namespace tensorferry::python {

struct NumPy {
  // Null until the program has imported it.
  static const NumPy* Find();

  // An array that shares the memory of `host`, a _core.Tensor. `dtype` is NumPy's for it.
  nb::object Wrap(nb::object host, nb::handle dtype) const;

  nb::handle ndarray;
  nb::handle generic;
  void* const* functions = nullptr;  // Its C API.
};

struct DlpackExchange;

struct Torch {
  // Null until the program has imported it.
  static const Torch* Find();

  // Whether it is a Tensor or Parameter, and not of a subclass that may answer as it likes.
  bool IsPlain(nb::handle value) const {
    return value.type().is(tensor) || value.type().is(parameter);
  }
  // The address, shape and strides of a plain, dense tensor in host memory, with one C call in
  // place of eight to Python. Nothing for any other tensor, or if this PyTorch lacks that call.
  std::optional<TensorView> Locate(nb::handle value) const;
  // A tensor that shares `host`'s memory. `dtype` is PyTorch's for it, and is needed only for the
  // rarer types. Any thread may drop the tensor, without the GIL.
  nb::object Wrap(Tensor host, nb::handle dtype) const;

  nb::handle tensor;
  nb::handle parameter;
  nb::handle strided;
  nb::handle cuda;
  nb::handle from_dlpack;
  const DlpackExchange* exchange = nullptr;
};

}  // namespace tensorferry::python
