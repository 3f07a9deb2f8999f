#pragma once

#include <nanobind/nanobind.h>

namespace tensorferry::python {

void BindClient(nanobind::module_& module);

}  // namespace tensorferry::python
