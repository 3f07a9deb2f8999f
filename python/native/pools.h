#pragma once

#include <nanobind/nanobind.h>

namespace tensorferry::python {

void BindPools(nanobind::module_& module);

}  // namespace tensorferry::python
