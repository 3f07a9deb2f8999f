// Python's memory as views, and our results as DLPack objects.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "tensorferry/tensor.h"

namespace tensorferry::python {

// Keeps its memory valid. Drop it with the GIL held.
struct HeldView {
  TensorView view;
  std::shared_ptr<void> owner;
};

Dims DimsOf(const nanobind::tuple& numbers);
nanobind::tuple TupleOf(const Dims& dims);
// From names and Views.
TensorGroup GroupOf(const nanobind::dict& views);

void BindTensors(nanobind::module_& module);

}  // namespace tensorferry::python
