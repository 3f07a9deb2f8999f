// PyTorch's host storage, which can free or move a tensor's bytes while a view of them is in use.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

#include "python/native/tensors.h"

namespace tensorferry::python {

// Checks that the view lies in its storage's `size` bytes at `address`, and keeps `owners`. If it
// `watches`, the view's transfers fail once the tensor has another storage or the storage other
// bytes. `tensor` and `storage` are the addresses of PyTorch's objects, which `owners` keep alive.
void Protect(HeldView& held, nanobind::object owners, const nanobind::str& name, uintptr_t tensor,
             uintptr_t storage, uintptr_t address, size_t size, bool watches);

// A buffer of host memory that keeps `owner` alive.
nanobind::ndarray<nanobind::array_api> AliasBytes(uintptr_t address, size_t size,
                                                  nanobind::handle owner);

}  // namespace tensorferry::python
