// Python's memory as views, and our results as DLPack objects.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "tensorferry/tensor.h"

namespace tensorferry::python {

// Keeps its memory valid. Drop it with the GIL held.
struct HeldView {
  TensorView view;
  std::shared_ptr<void> owner;
  // For a PyTorch tensor on the host: see storage.h.
  nanobind::object storage_owners = {};
  std::unique_ptr<internal::MemoryGuard> guard = {};
};

Dims DimsOf(const nanobind::tuple& numbers);
nanobind::tuple TupleOf(const Dims& dims);
// From names and Views.
TensorGroup GroupOf(const nanobind::dict& views);

// Calls start(view) or start(group), for a View or a dict of them.
template <typename Start>
auto WithViews(nanobind::handle views, Start start) {
  if (nanobind::isinstance<nanobind::dict>(views))
    return start(GroupOf(nanobind::borrow<nanobind::dict>(views)));
  return start(nanobind::cast<const HeldView&>(views).view);
}

void BindTensors(nanobind::module_& module);

}  // namespace tensorferry::python
