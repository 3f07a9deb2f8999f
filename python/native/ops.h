#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "tensorferry/op.h"

namespace tensorferry::python {

// The ops of an OpQueue.
std::vector<Op> OpsOf(nanobind::handle queue);

void BindOps(nanobind::module_& module);

}  // namespace tensorferry::python
