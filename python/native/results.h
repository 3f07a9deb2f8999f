// Turns what the library allocated into Python's tensors, without copying it.
#pragma once

#include "python/native/types.h"
#include "tensorferry/tensor.h"

namespace tensorferry::python {

// A tensor of that library, or else a tensorferry.Tensor.
nb::object ToPython(Tensor tensor, Origin library);

}  // namespace tensorferry::python
