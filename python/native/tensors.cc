#include "python/native/tensors.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "devices/blocking_ops.h"
#include "devices/gpu.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/storage.h"

namespace tensorferry::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype Dl(Code code, uint8_t bits, uint16_t lanes = 1) {
  return {static_cast<uint8_t>(code), bits, lanes};
}

// In the order of DType. DLPack has no name for NumPy's long double.
constexpr auto kDlpackTypes = std::to_array<nb::dlpack::dtype>({
    Dl(Code::Bool, 8),           Dl(Code::Int, 8),
    Dl(Code::Int, 16),           Dl(Code::Int, 32),
    Dl(Code::Int, 64),           Dl(Code::UInt, 8),
    Dl(Code::UInt, 16),          Dl(Code::UInt, 32),
    Dl(Code::UInt, 64),          Dl(Code::Float, 16),
    Dl(Code::Bfloat, 16),        Dl(Code::Float, 32),
    Dl(Code::Float, 64),         {},
    Dl(Code::Complex, 32),       Dl(Code::Complex, 64),
    Dl(Code::Complex, 128),      {},
    Dl(Code::Float8_E4M3FN, 8),  Dl(Code::Float8_E4M3FNUZ, 8),
    Dl(Code::Float8_E5M2, 8),    Dl(Code::Float8_E5M2FNUZ, 8),
    Dl(Code::Float8_E8M0FNU, 8), Dl(Code::Float4_E2M1FN, 4, 2),
});
static_assert(kDlpackTypes.size() == static_cast<size_t>(DType::kFloat4E2M1FNx2) + 1);

DeviceId DeviceOf(int gpu) { return gpu < 0 ? DeviceId() : DeviceId{DeviceType::kGpu, gpu}; }

HeldView FromAddress(uintptr_t address, uint8_t dtype, const IntTuple& shape,
                     const IntTuple& strides, int gpu, bool read_only, uint8_t origin,
                     nb::object owner) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  TensorView view(reinterpret_cast<void*>(address), DType{dtype}, DimsOf(shape), DimsOf(strides));
  view.device = DeviceOf(gpu);
  view.read_only = read_only;
  view.origin = Origin{origin};
  return {std::move(view), std::make_shared<nb::object>(std::move(owner))};
}

HeldView FromBuffer(nb::handle exporter, uint8_t dtype, uint8_t origin) {
  const std::shared_ptr<Py_buffer> buffer(new Py_buffer(), [](Py_buffer* unused) {
    PyBuffer_Release(unused);
    delete unused;
  });
  if (PyObject_GetBuffer(exporter.ptr(), buffer.get(), PyBUF_STRIDES) != 0)
    throw nb::python_error();
  TensorView view(buffer->buf, DType{dtype}, {});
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
  view.origin = Origin{origin};
  return {std::move(view), buffer};
}

HeldView FromCapsule(nb::handle capsule, uint8_t origin) {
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
  view.origin = Origin{origin};
  return {std::move(view), array};
}

nb::ndarray<nb::array_api> Export(nb::pointer_and_handle<Tensor> tensor, bool as_bytes) {
  const TensorView& view = tensor.p->view();
  std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  if (as_bytes) shape = {view.byte_size()};
  const nb::dlpack::dtype dtype =
      kDlpackTypes[static_cast<size_t>(as_bytes ? DType::kUInt8 : view.dtype)];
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

Dims DimsOf(const nb::tuple& numbers) {
  Dims dims;
  for (nb::handle number : numbers) dims.push_back(nb::cast<int64_t>(number));
  return dims;
}

IntTuple TupleOf(const Dims& dims) {
  nb::list numbers;
  for (int64_t number : dims) numbers.append(number);
  return nb::tuple(numbers);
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
  nb::class_<HeldView>(module, "View").def("protect", &Protect).def("await_stream", &AwaitStream);
  module.def("alias_bytes", &AliasBytes);
  module.def("view_of_address", &FromAddress);
  module.def("view_of_buffer", &FromBuffer);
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

  nb::class_<Tensor>(module, "Tensor")
      .def("export", &Export)
      .def("describe", [](const Tensor& tensor) {
        const TensorView& view = tensor.view();
        return std::tuple(static_cast<int>(view.dtype), TupleOf(view.shape),
                          GpuIndexOf(view.device), static_cast<int>(view.origin));
      });
}

}  // namespace tensorferry::python
