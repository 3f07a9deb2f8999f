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

void BindTensors(nanobind::module_& module);

}  // namespace tensorferry::python
