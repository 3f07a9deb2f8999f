#pragma once

#include <nanobind/nanobind.h>

#include "tensorferry/op.h"

namespace tensorferry::python {

// (name as bytes, start, stop or None).
nanobind::tuple ToPython(const Task& task);
// (tensors, epoch, task, index), or None. The tensors are a Tensor or a dict of them.
nanobind::object ToPython(std::optional<Element> element);

void BindJobs(nanobind::module_& module);

}  // namespace tensorferry::python
