// Python's memory as views, and our results as DLPack objects.
#pragma once

#include <memory>

#include "base/ownership.h"
#include "python/native/types.h"
#include "tensorferry/tensor.h"

namespace tensorferry::python {

// Python's _core.View: a view, and what keeps its memory valid. Destroy it with the GIL held.
struct HeldView {
  TensorView view;
  MemoryOwner owner;
  // For a PyTorch tensor: see storage.h.
  nb::object storage_owners = {};
  std::unique_ptr<internal::MemoryGuard> guard = {};
};

using ViewDict = DictOf<HeldView>;
using ViewOrDict = nb::typed<nb::handle, std::variant<HeldView, ViewDict>>;

Dims DimsOf(const nb::tuple& numbers);
IntTuple TupleOf(const Dims& dims);
TensorGroup GroupOf(const nb::dict& views);

// Python names a GPU by its index, and the host by -1.
inline int GpuIndexOf(DeviceId device) {
  return device.type == DeviceType::kGpu ? device.index : -1;
}

// Hands named Tensors over to Python.
template <typename NamedTensors>
nb::object ToDict(NamedTensors tensors) {
  nb::dict dict;
  for (auto& [name, tensor] : tensors) dict[Text(name)] = std::move(tensor);
  return dict;
}

// Calls start(view) or start(group), for a View or a dict of them.
template <typename Start>
auto WithViews(nb::handle views, Start start) {
  if (nb::isinstance<nb::dict>(views)) return start(GroupOf(nb::borrow<nb::dict>(views)));
  return start(nb::cast<const HeldView&>(views).view);
}

}  // namespace tensorferry::python
