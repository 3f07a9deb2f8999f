// PyTorch's storage, which can free or move a tensor's bytes while a view of them is in use.
#pragma once

#include <cstdint>

#include "python/native/tensors.h"

namespace tensorferry::python {

// Checks that the view lies within its storage's `size` bytes at `address`, and keeps `owners`
// alive. With `watches`, the view's transfers fail once the tensor gets another storage, or the
// storage other bytes. `tensor` and `storage` are the addresses of PyTorch's objects, which
// `owners` hold.
void Protect(HeldView& held, nb::object owners, const nb::str& name, uintptr_t tensor,
             uintptr_t storage, uintptr_t address, size_t size, bool watches);

// A buffer of host memory that keeps `owner` alive.
nb::ndarray<nb::array_api> AliasBytes(uintptr_t address, size_t size, nb::handle owner);

}  // namespace tensorferry::python
