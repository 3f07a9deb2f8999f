#include "python/native/results.h"

#include <array>

#include "python/native/bindings.h"
#include "python/native/dlpack.h"
#include "python/native/libraries.h"
#include "python/native/objects.h"
#include "python/native/tensors.h"

namespace tensorferry::python {
namespace {

// From _tensors/results.py.
struct ResultHooks {
  nb::handle dtype_in;
  nb::handle other_result;
} result_hooks;

// NumPy's or PyTorch's object for a dtype, or None if the library or its type is missing here.
nb::handle DTypeIn(Origin library, DType dtype) {
  static std::array<std::array<nb::handle, kDlpackTypes.size()>, 2> known;
  nb::handle& found = known.at(library == Origin::kTorch ? 1 : 0).at(static_cast<size_t>(dtype));
  if (!found.is_valid()) {
    found = Invoke(result_hooks.dtype_in, nb::int_(static_cast<int>(library)), Text(NameOf(dtype)))
                .release();
  }
  return found;
}

nb::ndarray<nb::array_api> Export(nb::pointer_and_handle<Tensor> tensor, bool as_bytes) {
  const TensorView& view = tensor.p->view();
  std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  if (as_bytes) shape = {view.byte_size()};
  const nb::dlpack::dtype dtype = DlpackTypeOf(as_bytes ? DType::kUInt8 : view.dtype);
  if (dtype.bits == 0) throw nb::buffer_error("DLPack has no type for NumPy's long double");
  const bool on_gpu = view.device.type == DeviceType::kGpu;
  return {view.data,
          shape.size(),
          shape.data(),
          tensor.h,
          nullptr,
          dtype,
          on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
          on_gpu ? view.device.index : 0};
}

// The buffer protocol, by which NumPy finds that an array's base is writable.
int GetBytes(PyObject* self, Py_buffer* buffer, int flags) {
  const TensorView& view = nb::inst_ptr<Tensor>(self)->view();
  if (!nb::inst_ready(self) || view.device.type != DeviceType::kCpu) {
    buffer->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, "the tensor is not in host memory");
    return -1;
  }
  return PyBuffer_FillInfo(buffer, self, view.data, static_cast<Py_ssize_t>(view.byte_size()),
                           /*readonly=*/0, flags);
}

}  // namespace

nb::object ToPython(Tensor tensor, Origin library) {
  if (library != Origin::kOther && tensor.view().device.type == DeviceType::kCpu) {
    if (const nb::handle dtype = DTypeIn(library, tensor.dtype()); !dtype.is_none()) {
      if (library == Origin::kTorch) {
        if (const Torch* torch = Torch::Find()) return torch->Wrap(std::move(tensor), dtype);
      } else if (const NumPy* numpy = NumPy::Find()) {
        return numpy->Wrap(nb::cast(std::move(tensor)), dtype);
      }
    }
  }
  return Invoke(result_hooks.other_result, nb::cast(std::move(tensor)),
                nb::int_(static_cast<int>(library)));
}

void BindResults(nb::module_& module) {
  static const std::array kSlots = {
      PyType_Slot{Py_bf_getbuffer, reinterpret_cast<void*>(&GetBytes)}, PyType_Slot{}};
  nb::class_<Tensor>(module, "Tensor", nb::type_slots(kSlots.data()))
      .def("export", &Export)
      .def("describe", [](const Tensor& tensor) {
        const TensorView& view = tensor.view();
        return std::tuple(static_cast<int>(view.dtype), TupleOf(view.shape),
                          GpuIndexOf(view.device));
      });
  module.def("set_result_hooks", [](nb::object dtype_in, nb::object other_result) {
    result_hooks = {dtype_in.release(), other_result.release()};
  });
  // As `library`'s tensor if `always`, or if its sender's was neither NumPy's nor PyTorch's.
  module.def("to_python", [](const Tensor& tensor, uint8_t library, bool always) {
    const Origin own = tensor.view().origin;
    return nb::borrow<nb::any>(
        ToPython(tensor, always || own == Origin::kOther ? Origin{library} : own));
  });
}

}  // namespace tensorferry::python
