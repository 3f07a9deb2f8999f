#include "python/native/tensors.h"

#include <algorithm>

#include "base/status.h"
#include "devices/blocking_ops.h"
#include "devices/gpu.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/dlpack.h"
#include "python/native/objects.h"

namespace tensorferry::python {
namespace {

struct HeldBuffer : Py_buffer {
  HeldBuffer() : Py_buffer() {}
  HeldBuffer(const HeldBuffer&) = delete;
  HeldBuffer& operator=(const HeldBuffer&) = delete;
  ~HeldBuffer() { PyBuffer_Release(this); }
};

HeldView FromAddress(uintptr_t address, uint8_t dtype, const IntTuple& shape,
                     const IntTuple& strides, int gpu, bool read_only, nb::object owner) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  TensorView view(reinterpret_cast<void*>(address), DType{dtype}, DimsOf(shape), DimsOf(strides));
  view.device = DeviceOf(gpu);
  view.read_only = read_only;
  return {std::move(view), std::make_shared<nb::object>(std::move(owner))};
}

HeldView FromCapsule(nb::handle capsule) {
  using Array = nb::ndarray<nb::ro>;
  nb::ndarray<> writable;
  const bool read_only = !nb::try_cast(capsule, writable, /*convert=*/false);
  const auto array =
      std::make_shared<Array>(read_only ? nb::cast<Array>(capsule, false) : Array(writable));
  const auto* dtype = std::find(kDlpackTypes.begin(), kDlpackTypes.end(), array->dtype());
  if (dtype == kDlpackTypes.end()) {
    Check(Invalid("the DLPack type ", array->dtype().code, " of ", array->dtype().bits,
                  " bits is not supported"));
  }
  TensorView view(const_cast<void*>(array->data()),
                  static_cast<DType>(dtype - kDlpackTypes.begin()), {});
  for (size_t i = 0; i < array->ndim(); ++i) {
    view.shape.push_back(static_cast<int64_t>(array->shape(i)));
    view.strides.push_back(array->stride(i));
  }
  const int device = array->device_type();
  if (device == nb::device::cuda::value || device == nb::device::cuda_managed::value) {
    view.device = DeviceOf(array->device_id());
  } else if (device != nb::device::cpu::value && device != nb::device::cuda_host::value) {
    Check(Invalid("the DLPack device type ", device, " is neither the host nor CUDA"));
  }
  view.read_only = read_only;
  return {std::move(view), array};
}

void AwaitStream(const HeldView& held, uintptr_t stream) {
  if (held.view.device.type != DeviceType::kGpu) return;
  Gpu& gpu = *Checked(DiscoverGpus()).at(held.view.device.index);
  const std::shared_ptr<GpuEvent> end = Checked(gpu.RecordEvent(Stream(stream)));
  Check(Interruptibly(
      [&](const std::stop_token& cancel) { return AwaitGpu(*end, {.cancel = cancel}).status(); }));
}

int GpuAt(uintptr_t address) {
  const std::vector<Gpu*> gpus = Checked(DiscoverGpus());
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto allocation = gpus[0]->AllocationAt(reinterpret_cast<const void*>(address));
  return allocation ? allocation->gpu : -1;
}

}  // namespace

HeldView ViewOfBuffer(nb::handle exporter, DType dtype) {
  auto buffer = std::make_shared<HeldBuffer>();
  if (PyObject_GetBuffer(exporter.ptr(), buffer.get(), PyBUF_STRIDES) != 0)
    throw nb::python_error();
  TensorView view(buffer->buf, dtype, {});
  if (static_cast<size_t>(buffer->itemsize) != SizeOf(view.dtype)) {
    Check(
        Invalid("the buffer's items take ", buffer->itemsize, " bytes, which its format does not"));
  }
  for (int i = 0; i < buffer->ndim; ++i) {
    view.shape.push_back(buffer->shape[i]);
    if (buffer->strides == nullptr) continue;
    if (buffer->shape[i] > 1 && buffer->strides[i] % buffer->itemsize != 0) {
      Check(
          Invalid("a stride of ", buffer->strides[i], " bytes is not a whole number of elements"));
    }
    view.strides.push_back(buffer->strides[i] / buffer->itemsize);
  }
  view.read_only = buffer->readonly != 0;
  return {std::move(view), std::move(buffer)};
}

Dims DimsOf(const nb::tuple& numbers) {
  Dims dims;
  for (nb::handle number : numbers) dims.push_back(nb::cast<int64_t>(number));
  return dims;
}

IntTuple TupleOf(const Dims& dims) {
  const nb::object numbers = ResultOf([&] { return PyTuple_New(std::ssize(dims)); });
  for (Py_ssize_t i = 0; i < std::ssize(dims); ++i) {
    PyTuple_SetItem(numbers.ptr(), i, nb::int_(dims[i]).release().ptr());
  }
  return nb::borrow<IntTuple>(numbers);
}

TensorGroup GroupOf(const nb::dict& views) {
  TensorGroup group;
  group.reserve(views.size());
  for (const auto& [name, view] : views) {
    group.emplace_back(nb::cast<std::string>(name), nb::cast<const HeldView&>(view).view);
  }
  return group;
}

void BindTensors(nb::module_& module) {
  module.def("dtype_names", [] {
    std::vector<std::string_view> names(kDlpackTypes.size());
    for (size_t i = 0; i < names.size(); ++i) names[i] = NameOf(static_cast<DType>(i));
    return names;
  });
  nb::class_<HeldView>(module, "View").def("await_stream", &AwaitStream);
  module.def("view_of_address", &FromAddress);
  module.def("view_of_buffer", [](nb::handle exporter, uint8_t dtype) {
    return ViewOfBuffer(exporter, DType{dtype});
  });
  module.def("view_of_capsule", &FromCapsule);
  module.def("gpu_at", &GpuAt);
  module.def("add_torch_streams", [](int gpu, const std::vector<uintptr_t>& handles) {
    std::vector<void*> streams(handles.size());
    std::ranges::transform(handles, streams.begin(), Stream);
    Checked(DiscoverGpus()).at(gpu)->AddProgramStreams(streams);
  });
  module.def("count_gpus", [] {
    return WithoutGil([] { return DiscoverGpus().ok() ? DiscoverGpus()->size() : 0; });
  });
}

}  // namespace tensorferry::python
