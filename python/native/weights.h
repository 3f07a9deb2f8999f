#pragma once

#include <nanobind/nanobind.h>

namespace tensorferry::python {

void BindWeights(nanobind::module_& module);

}  // namespace tensorferry::python
