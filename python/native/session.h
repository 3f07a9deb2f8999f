#pragma once

#include <nanobind/nanobind.h>

#include "tensorferry/path.h"

namespace tensorferry::python {

nanobind::tuple ToTuple(const Path& path);

void BindSession(nanobind::module_& module);

}  // namespace tensorferry::python
