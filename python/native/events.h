// News from the library's threads, which never take the GIL. A Python thread collects it.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace tensorferry::python {

void PostDone(uint64_t token);

void BindEvents(nanobind::module_& module);

}  // namespace tensorferry::python
