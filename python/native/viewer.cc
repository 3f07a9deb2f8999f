#include "python/native/viewer.h"

#include "base/status.h"
#include "python/native/arguments.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/objects.h"

namespace tensorferry::python {
namespace {

// Only another thread could free the tensor of a call that blocks. Below this size, holding its
// bytes would double the call's time, so its storage is only watched.
constexpr size_t kSmallestHeld = 64 << 10;

// From _tensors/views.py.
struct ViewHooks {
  nb::handle code_of_dtype;
  nb::handle view_other;
  nb::handle streams;
  nb::handle mapping;
  nb::handle codes;  // A dict of what code_of_dtype has answered. All are in native byte order.
} view_hooks;

std::optional<DType> KnownDType(nb::handle dtype) {
  PyObject* code = PyDict_GetItemWithError(view_hooks.codes.ptr(), dtype.ptr());
  if (code != nullptr) return DType{nb::cast<uint8_t>(nb::handle(code))};
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return std::nullopt;
}

DType DTypeOfTensor(nb::handle tensor) {
  const nb::object dtype = Get<"dtype">(tensor);
  if (const std::optional<DType> known = KnownDType(dtype)) return *known;
  const nb::object code = Invoke(view_hooks.code_of_dtype, dtype);
  view_hooks.codes[dtype] = code;
  return DType{nb::cast<uint8_t>(code)};
}

bool IsMapping(nb::handle value) {
  if (nb::isinstance<nb::dict>(value)) return true;
  if (Viewer::IsPlain(value)) return false;
  const int answer =
      ParkingAtExit([&] { return PyObject_IsInstance(value.ptr(), view_hooks.mapping.ptr()); });
  if (answer < 0) throw nb::python_error();
  return answer != 0;
}

// Whether its bytes are not its values. PyTorch conjugates only complex tensors.
bool IsLazy(nb::handle tensor, DType dtype) {
  const bool is_complex = dtype >= DType::kComplex32 && dtype <= DType::kComplex256;
  return (is_complex && IsTrue(Ask<"is_conj">(tensor))) || IsTrue(Ask<"is_neg">(tensor));
}

}  // namespace

Viewer::Viewer(Anything stream, Use use) : use_(use) {
  if (stream) streams_ = Invoke(view_hooks.streams, *stream);
}

bool Viewer::IsPlain(nb::handle value) {
  const NumPy* numpy = NumPy::Find();
  if (numpy != nullptr && value.type().is(numpy->ndarray)) return true;
  const Torch* torch = Torch::Find();
  return torch != nullptr && torch->IsPlain(value);
}

HeldView Viewer::View(nb::handle tensor, std::string_view name) {
  // Whoever has such a tensor has imported its library.
  const NumPy* numpy = NumPy::Find();
  if (numpy != nullptr && (IsA(tensor, numpy->ndarray) || IsA(tensor, numpy->generic))) {
    return OfNumPy(*numpy, tensor, name);
  }
  const Torch* torch = Torch::Find();
  if (torch != nullptr && IsA(tensor, torch->tensor)) return OfTorch(*torch, tensor, name);
  const nb::object other = Invoke(view_hooks.view_other, tensor, streams());
  return nb::cast<const HeldView&>(other);
}

ViewDict Viewer::ViewEach(nb::handle mapping) {
  ViewDict views;
  ForEachView(mapping, [&](nb::handle key, std::string_view, HeldView held) {
    views[key] = std::move(held);
  });
  return views;
}

ViewedValue Viewer::ViewValue(nb::handle value) {
  if (!IsMapping(value)) return {.lone = View(value), .group = {}, .owners = {}};
  ViewedValue viewed;
  viewed.is_group = true;
  ForEachView(value, [&](nb::handle, std::string_view name, HeldView held) {
    viewed.group.emplace_back(name, std::move(held.view));
    viewed.owners.push_back(std::move(held.owner));
  });
  return viewed;
}

uintptr_t Viewer::stream() const {
  return streams_.is_valid() ? nb::cast<uintptr_t>(Get<"handle">(streams_)) : 0;
}

void Viewer::AwaitCopies() const {
  if (streams_.is_valid()) Ask<"await_copies">(streams_);
}

void Viewer::ForEachView(nb::handle mapping, TakeView take) {
  const nb::object items = ResultOf([&] { return PyMapping_Items(mapping.ptr()); });
  for (const nb::handle item : nb::borrow<nb::list>(items)) {
    const nb::object key = item[0];
    if (!nb::isinstance<nb::str>(key)) {
      Raise(PyExc_TypeError, "a dict of tensors needs str keys, not %R", key.ptr());
    }
    const std::string_view name = TextOf(key, "a tensor's name");
    try {
      take(key, name, View(nb::object(item[1]), name));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TypeError) && !error.matches(InvalidArgumentType())) throw;
      Raise(error.type(), "%R: %S", key.ptr(), error.value().ptr());
    }
  }
}

HeldView Viewer::OfNumPy(const NumPy& numpy, nb::handle given, std::string_view name) {
  nb::object array = nb::borrow(given);
  if (!given.type().is(numpy.ndarray) && Has<"mask">(given)) {
    Raise(PyExc_TypeError, "a masked array would lose its mask; send its data and its mask");
  }
  const nb::object dtype = Get<"dtype">(array);
  std::optional<DType> code = KnownDType(dtype);
  if (!code) {
    if (!IsTrue(Get<"isnative">(dtype))) {
      CheckMayCopy("the destination is not in this machine's byte order",
                   "it is not in this machine's byte order; convert it first");
      array = Ask<"astype">(array, Ask<"newbyteorder">(dtype, nb::str("=")));
    }
    code = DTypeOfTensor(array);
  }
  // A scalar of ml_dtypes would show itself as bytes.
  if (!use_.writes && !IsA(array, numpy.ndarray)) array = Ask<"__getitem__">(array, nb::ellipsis());
  HeldView held = ViewOfBuffer(array, *code);
  held.view.origin = Origin::kNumPy;

  nb::object base = Get<"base">(array);
  while (IsA(base, numpy.ndarray)) base = Get<"base">(base);
  const Torch* torch = base.is_none() ? nullptr : Torch::Find();
  if (torch == nullptr || !IsA(base, torch->tensor)) return held;
  return Protected(std::move(held), *torch, base, Storage(base), name);  // From `Tensor.numpy()`.
}

HeldView Viewer::OfTorch(const Torch& torch, nb::handle given, std::string_view name) {
  if (std::optional<TensorView> view = torch.Locate(given)) {
    view->dtype = DTypeOfTensor(given);  // DLPack gives some of the rarer ones a wrong type.
    view->origin = Origin::kTorch;
    if (Storage storage(given); storage.address != 0 && !IsLazy(given, view->dtype)) {
      return Protected({*std::move(view), {}}, torch, given, std::move(storage), name);
    }
  }
  nb::object tensor = nb::borrow(given);
  TensorView view = AskTorch(torch, tensor);
  return Protected({std::move(view), {}}, torch, tensor, Storage(tensor), name);
}

TensorView Viewer::AskTorch(const Torch& torch, nb::object& tensor) {
  if (!Get<"layout">(tensor).is(torch.strided) || IsTrue(Get<"is_nested">(tensor))) {
    Raise(PyExc_TypeError, "a sparse or nested tensor cannot be transferred; send its parts");
  }
  TensorView view;
  view.origin = Origin::kTorch;
  view.dtype = DTypeOfTensor(tensor);
  if (IsLazy(tensor, view.dtype)) {
    CheckMayCopy("the destination is a conjugated or negated view",
                 "it is a conjugated or negated view; resolve it first");
    tensor = Ask<"resolve_neg">(Ask<"resolve_conj">(tensor));
  }
  if (IsTrue(Get<"is_cuda">(tensor))) {
    const nb::object gpu = Get<"index">(Get<"device">(tensor));
    Ask<"add_torch_gpu">(streams(), gpu);
    view.device = DeviceOf(nb::cast<int>(gpu));
  } else if (!IsTrue(Get<"is_cpu">(tensor))) {
    Raise(InvalidArgumentType(), "the tensor is on %S, not the host or CUDA",
          Get<"device">(tensor).ptr());
  }
  const auto address = nb::cast<uintptr_t>(Ask<"data_ptr">(tensor));
  view.data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  view.shape = DimsOf(nb::cast<nb::tuple>(Get<"shape">(tensor)));
  const auto offset = nb::cast<uintptr_t>(Ask<"storage_offset">(tensor));
  if (address == offset * SizeOf(view.dtype) && view.element_count() > 0) {
    Raise(PyExc_TypeError, "this %S has no memory of its own; pass its local tensor",
          Get<"__name__">(tensor.type()).ptr());
  }
  view.strides = DimsOf(nb::cast<nb::tuple>(Ask<"stride">(tensor)));
  return view;
}

HeldView Viewer::Protected(HeldView held, const Torch& torch, nb::handle tensor, Storage storage,
                           std::string_view name) {
  std::shared_ptr<Hold> hold;
  if (held.view.device.type == DeviceType::kCpu &&
      storage.size >= (use_.blocks ? kSmallestHeld : 1)) {
    hold = Hold::Take(torch, tensor, storage);
    if (hold != nullptr) holds_.push_back(hold);
  }
  // The old bytes are still right for a source whose tensor has moved on.
  const nb::handle followed = use_.writes || use_.follows ? tensor : nb::handle();
  Protect(held, name, std::move(storage), std::move(hold), followed);
  return held;
}

void Viewer::CheckMayCopy(const char* as_destination, const char* as_source) const {
  if (use_.writes) Check(Invalid(as_destination));
  if (use_.lasts || use_.follows) Check(Invalid(as_source));
}

nb::handle Viewer::streams() {
  if (!streams_.is_valid()) streams_ = Invoke(view_hooks.streams, nb::none());
  return streams_;
}

void BindViewer(nb::module_& module) {
  using namespace nb::literals;
  module.def("set_view_hooks", [](nb::object code_of_dtype, nb::object view_other,
                                  nb::object streams, nb::object mapping) {
    view_hooks = {code_of_dtype.release(), view_other.release(), streams.release(),
                  mapping.release(), nb::dict().release()};
  });
  module.def("is_plain", [](Anything value) { return Viewer::IsPlain(OrNone(value)); });
  nb::class_<ViewedValue>(module, "ViewedValue");  // NOLINT(bugprone-unused-raii)
  nb::class_<Viewer>(module, "Viewer")
      .def(
          "__init__",
          [](Viewer* self, Anything stream, bool writes, bool blocks, bool lasts, bool follows) {
            new (self) Viewer(stream, {writes, blocks, lasts, follows});
          },
          "stream"_a.none(), "writes"_a, "blocks"_a = false, "lasts"_a = false, "follows"_a = false)
      .def("__enter__", [](nb::handle_t<Viewer> self) { return self; })
      // A traceback can keep views alive long after their call.
      .def("__exit__",
           [](Viewer& viewer, Anything kind, Anything /*error*/, Anything /*traceback*/) {
             if (kind || viewer.use().blocks) ReleaseAll(viewer.holds());
           })
      .def("view", [](Viewer& viewer, Anything tensor) { return viewer.View(OrNone(tensor)); })
      .def("view_named",
           [](Viewer& viewer, nb::handle name, Anything tensor) {
             return viewer.View(OrNone(tensor), TextOf(name, "a tensor's name"));
           })
      .def("view_dict", &Viewer::ViewEach)
      .def("release", [](Viewer& viewer) { ReleaseAll(viewer.holds()); })
      .def("await_copies", &Viewer::AwaitCopies)
      .def("begin_destinations", [](Viewer& viewer) { viewer.use().writes = true; })
      .def_prop_ro("stream", &Viewer::stream);
}

}  // namespace tensorferry::python
