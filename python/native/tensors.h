// Python's memory as views.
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
};

using ViewDict = DictOf<HeldView>;
using ViewOrDict = nb::typed<nb::handle, std::variant<HeldView, ViewDict>>;

HeldView ViewOfBuffer(nb::handle exporter, DType dtype);
Dims DimsOf(const nb::tuple& numbers);
IntTuple TupleOf(const Dims& dims);
TensorGroup GroupOf(const nb::dict& views);

// Python names a GPU by its index, and the host by -1.
inline int GpuIndexOf(DeviceId device) {
  return device.type == DeviceType::kGpu ? device.index : -1;
}
inline DeviceId DeviceOf(int gpu) { return gpu < 0 ? DeviceId() : DeviceId{DeviceType::kGpu, gpu}; }

// Hands named Tensors over to Python.
template <typename NamedTensors>
nb::object ToDict(NamedTensors tensors) {
  nb::dict dict;
  for (auto& [name, tensor] : tensors) dict[Text(name)] = std::move(tensor);
  return dict;
}

}  // namespace tensorferry::python
