#pragma once

#include <nanobind/nanobind.h>

namespace tensorferry::python {

void BindGraphs(nanobind::module_& module);

}  // namespace tensorferry::python
