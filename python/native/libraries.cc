#include "python/native/libraries.h"

#include <memory>

#include "python/native/dlpack.h"
#include "python/native/objects.h"

namespace tensorferry::python {

// The start of the table that DLPack 1 defines for `__dlpack_c_exchange_api__`.
struct DlpackExchange {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_table;
  std::array<void (*)(), 3> other_functions;
  // May be null. Returns 0, or else raises. The shape and strides remain the tensor's.
  int (*describe)(void* tensor, nb::dlpack::dltensor* described);
};

namespace {

// DLPack's DLManagedTensor, and what it keeps alive.
struct ExportedTensor {
  nb::dlpack::dltensor described;
  void* context = this;
  void (*deleter)(ExportedTensor*) = [](ExportedTensor* self) { delete self; };
  Tensor owner;
};

// Whoever takes the tensor renames its capsule.
constexpr const char* kUntaken = "dltensor";

void DeleteUntaken(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kUntaken) == 0) return;
  delete static_cast<ExportedTensor*>(PyCapsule_GetPointer(capsule, kUntaken));
}

// Older versions of PyTorch know fewer of DLPack's types than of their own. The others cross as
// integers of their size.
DType CrossesAs(DType dtype) {
  using enum DType;
  if (dtype <= kUInt8 || (dtype >= kFloat16 && dtype <= kFloat64)) return dtype;
  if (dtype == kComplex64 || dtype == kComplex128) return dtype;
  const size_t size = SizeOf(dtype);
  return size == 1 ? kInt8 : size == 2 ? kInt16 : size == 4 ? kInt32 : kInt64;
}

const DlpackExchange* ExchangeOf(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (!Has<"__dlpack_c_exchange_api__">(type)) return nullptr;
  const nb::object capsule = Get<"__dlpack_c_exchange_api__">(type);
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* table = static_cast<DlpackExchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return table->major_version == 1 && table->describe != nullptr ? table : nullptr;
}

// Sets `found` to load(module), unless the module is missing, blocked or only partly imported.
template <typename Library, typename Load>
const Library* LoadLibrary(std::optional<Library>& found, nb::handle module, Load load) {
  if (!module.is_valid() || module.is_none()) return nullptr;
  try {
    return &found.emplace(load(nb::borrow(module)));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_AttributeError)) throw;
    return nullptr;
  }
}

}  // namespace

const NumPy* NumPy::Find() {
  static std::optional<NumPy> found;
  if (found) return &*found;
  return LoadLibrary(found, ImportedModule<"numpy">(), [](nb::handle numpy) {
    nb::handle core = ImportedModule<"numpy._core._multiarray_umath">();
    if (!core.is_valid()) core = ImportedModule<"numpy.core._multiarray_umath">();  // NumPy 1.
    const nb::object table = Get<"_ARRAY_API">(core.is_valid() ? core : numpy);
    void* functions = PyCapsule_GetPointer(table.ptr(), nullptr);
    if (functions == nullptr) throw nb::python_error();
    return NumPy{Get<"ndarray">(numpy).release(), Get<"generic">(numpy).release(),
                 static_cast<void* const*>(functions)};
  });
}

nb::object NumPy::Wrap(nb::object host, nb::handle dtype) const {
  // Calling `ndarray` takes five times as long. Each function takes over a reference: to the dtype,
  // and to the base.
  using NewFromDescr =
      PyObject* (*)(PyObject * type, PyObject * dtype, int rank, const int64_t* shape,
                    const int64_t* strides, void* data, int flags, PyObject* like);
  using SetBaseObject = int (*)(PyObject * array, PyObject * base);
  constexpr size_t kNewFromDescr = 94, kSetBaseObject = 282;
  constexpr int kWritable = 0x400;
  const TensorView& view = nb::inst_ptr<Tensor>(host)->view();
  nb::object array = ResultOf([&] {
    return reinterpret_cast<NewFromDescr>(functions[kNewFromDescr])(
        ndarray.ptr(), dtype.inc_ref().ptr(), static_cast<int>(view.shape.size()),
        view.shape.data(), nullptr, view.data, kWritable, nullptr);
  });
  const auto set_base = reinterpret_cast<SetBaseObject>(functions[kSetBaseObject]);
  if (set_base(array.ptr(), host.release().ptr()) != 0) throw nb::python_error();
  return array;
}

const Torch* Torch::Find() {
  static std::optional<Torch> found;
  if (found) return &*found;
  return LoadLibrary(found, ImportedModule<"torch">(), [](nb::handle torch) {
    return Torch{.tensor = Get<"Tensor">(torch).release(),
                 .parameter = Get<"Parameter">(Get<"nn">(torch)).release(),
                 .strided = Get<"strided">(torch).release(),
                 .cuda = Get<"cuda">(torch).release(),
                 // The public function takes half as long again, to find that it has a capsule.
                 .from_dlpack = Get<"_from_dlpack">(Get<"_C">(torch)).release(),
                 .exchange = ExchangeOf(Get<"Tensor">(torch))};
  });
}

std::optional<TensorView> Torch::Locate(nb::handle value) const {
  if (exchange == nullptr || !IsPlain(value)) return std::nullopt;
  nb::dlpack::dltensor described;
  if (exchange->describe(value.ptr(), &described) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  if (described.device.device_type != nb::device::cpu::value || described.data == nullptr) {
    return std::nullopt;
  }
  std::optional<TensorView> view(std::in_place);
  view->data = static_cast<std::byte*>(described.data) + described.byte_offset;
  view->shape.assign(described.shape, described.shape + described.ndim);
  if (described.strides != nullptr) {
    view->strides.assign(described.strides, described.strides + described.ndim);
  }
  return view;
}

nb::object Torch::Wrap(Tensor host, nb::handle dtype) const {
  const DType carrier = CrossesAs(host.dtype());
  const bool is_own = carrier == host.dtype();
  auto exported = std::make_unique<ExportedTensor>();
  exported->owner = std::move(host);
  const TensorView& view = exported->owner.view();
  exported->described = {.data = view.data,
                         .device = {nb::device::cpu::value, 0},
                         .ndim = static_cast<int32_t>(view.shape.size()),
                         .dtype = DlpackTypeOf(carrier),
                         .shape = const_cast<int64_t*>(view.shape.data())};
  const nb::object capsule =
      ResultOf([&] { return PyCapsule_New(exported.get(), kUntaken, &DeleteUntaken); });
  std::ignore = exported.release();
  nb::object wrapped = Invoke(from_dlpack, capsule);
  if (is_own) return wrapped;
  return Ask<"detach">(Ask<"view">(wrapped, dtype));  // To autograd it is no view of anything.
}

}  // namespace tensorferry::python
