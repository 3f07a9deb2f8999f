"""Describes callers' tensors to the library, without copying them."""

import importlib
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import _core
from .._errors import InvalidArgument
from .storage import Hold, can_hold
from .torch_streams import add_torch_streams, current_stream_handle

# As tensorferry::Origin.
OTHER, NUMPY, TORCH = range(3)

DTYPES = _core.dtype_names()  # Indexed by tensorferry::DType.
_CODES = {name: code for code, name in enumerate(DTYPES)}
_codes_by_dtype: dict[Any, int] = {}
_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_FORMAT_KINDS = (
    {"?": "b", "Zf": "c", "Zd": "c", "Zg": "c"}
    | dict.fromkeys("bhilqn", "i")
    | dict.fromkeys("cBHILQN", "u")
    | dict.fromkeys("efdg", "f")
)
_DLPACK_CUDA = 2, 13
_LEGACY_STREAM = 1
# Only another thread could free the tensor of a call that blocks. Below this size, holding its
# bytes would double the call's time, so its storage is only watched.
_SMALLEST_HELD = 64 << 10

_VIEWERS: dict[type, Callable[["Viewer", Any], _core.View]] = {}  # Quicker than isinstance.

Views = _core.View | dict[str, _core.View]


class NotATensorError(TypeError):
    pass


def _code(name: str, shown: object) -> int:
    if name not in _CODES:
        raise TypeError(f"the dtype {shown} cannot be transferred; view it as uint8")
    return _CODES[name]


def _code_of_kind(kind: str, size: int, shown: object) -> int:
    return _code("bool" if kind == "b" else f"{_KINDS.get(kind)}{8 * size}", shown)


def _code_of_dtype(dtype: Any) -> int:
    """PyTorch, NumPy and ml_dtypes print their types under our names."""
    code = _codes_by_dtype.get(dtype)
    if code is None:
        code = _codes_by_dtype[dtype] = _code(str(dtype).removeprefix("torch."), dtype)
    return code


def dtype_name(dtype: Any) -> str:
    """From a name, or a type of PyTorch, NumPy or ml_dtypes."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").removesuffix("_")
    if name not in _CODES:
        raise InvalidArgument(f"{dtype!r} is not a dtype, such as 'float32' or torch.bfloat16")
    return name


def dtype_code(dtype: Any) -> int:
    return _CODES[dtype_name(dtype)]


def as_tensor(value: Any, dtype: str | None) -> Any:
    """Makes an array of Python's own numbers and lists, and leaves anything else."""
    if type(value) not in (bool, int, float, complex, list, tuple):
        return value
    return importlib.import_module("numpy").asarray(value, dtype)


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle


def is_known(value: object) -> bool:
    """Whether a tensor of this type has been viewed before. It is quick, and most tensors pass."""
    return type(value) in _VIEWERS


def one_for_each_stream(tensors: Iterable[Any]) -> list[Any]:
    """One tensor for each library and GPU, which is all that `Viewer.stream_of` needs."""
    by_device = {(type(each), str(getattr(each, "device", ""))): each for each in tensors}
    return [tensor for (_, device), tensor in by_device.items() if device != "cpu"]


class Viewer:
    """Views one call's tensors, and finds the stream that the call must wait for.

    A view holds its tensor's bytes until it is dropped. A traceback can put that off, so leaving a
    `with` releases them: always if the call `blocks`, and otherwise if it has failed.

    The library `writes` a destination. A view `lasts` if it serves many transfers, so that a copy
    cannot stand in for the tensor. It also `follows` if peers expect the tensor's current bytes.
    """

    __slots__ = (
        "_blocks",
        "_follows",
        "_holds",
        "_lasts",
        "_name",
        "_stream_given",
        "_torch_streams",
        "_unordered",
        "stream",
        "writes",
    )

    def __init__(
        self,
        stream: object,
        writes: bool,
        blocks: bool = False,
        lasts: bool = False,
        follows: bool = False,
    ) -> None:
        self._lasts = lasts or follows
        self._follows = follows
        self._blocks = blocks
        self._stream_given = stream is not None
        self.writes = writes
        self._name = ""
        self._holds: list[Hold] = []
        self._unordered: list[_core.View] = []
        self._torch_streams: dict[int, int] = {}  # Handles, by GPU.
        # The library takes 0 for "no stream", and would then read pinned memory without waiting.
        self.stream = 0 if stream is None else _handle_of(stream) or _LEGACY_STREAM

    def __enter__(self) -> "Viewer":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._holds and (kind or self._blocks):
            self.release()

    def release(self) -> None:
        """Lets PyTorch resize the tensors again. Call it once the library no longer uses them."""
        holds, self._holds = self._holds, []
        for hold in holds:
            hold.release()

    def await_copies(self) -> None:
        """Waits for our copies on `stream`, since other libraries' later work may not wait."""
        for view in self._unordered:
            view.await_stream(self.stream)

    @staticmethod
    def stream_of(tensors: list[Any], stream: object) -> int:
        """The stream that a call must now wait for, if its tensors were viewed earlier."""
        viewer = Viewer(stream, writes=False)
        for tensor in tensors:
            viewer.view(tensor)
        return viewer.stream

    def view_all(self, value: object) -> Views:
        if known := _VIEWERS.get(type(value)):
            return known(self, value)
        return self.view_dict(value) if isinstance(value, Mapping) else self.view(value)

    def view_dict(self, value: Mapping[str, Any]) -> dict[str, _core.View]:
        views = {}
        for name, tensor in value.items():
            if not isinstance(name, str):
                raise TypeError(f"a dict of tensors needs str keys, not {name!r}")
            try:
                views[name] = self.view_named(name, tensor)
            except (TypeError, InvalidArgument) as error:
                raise type(error)(f"{name!r}: {error}") from None
        return views

    def view_named(self, name: str, tensor: Any) -> _core.View:
        self._name = name
        return self.view(tensor)

    def view(self, tensor: Any) -> _core.View:
        if known := _VIEWERS.get(type(tensor)):
            return known(self, tensor)
        # Whoever has such a tensor has imported its library.
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and isinstance(tensor, (numpy.ndarray, numpy.generic)):
            if hasattr(tensor, "mask"):
                raise TypeError("a masked array would lose its mask; send its data and its mask")
            return _VIEWERS.setdefault(type(tensor), Viewer._of_numpy)(self, tensor)
        if torch and isinstance(tensor, torch.Tensor):
            return _VIEWERS.setdefault(type(tensor), Viewer._of_torch)(self, tensor)
        if hasattr(tensor, "__dlpack__"):
            return self._of_dlpack(tensor)
        if hasattr(tensor, "__cuda_array_interface__"):
            return self._of_cuda_array(tensor)
        return self._of_buffer(tensor)

    def _of_numpy(self, array: Any) -> _core.View:
        if not array.dtype.isnative:
            if self.writes:
                raise InvalidArgument("the destination is not in this machine's byte order")
            if self._lasts:
                raise InvalidArgument("it is not in this machine's byte order; convert it first")
            array = array.astype(array.dtype.newbyteorder("="))
        code = _code_of_dtype(array.dtype)
        # A scalar of ml_dtypes would show itself as bytes.
        view = _core.view_of_buffer(array if array.ndim or self.writes else array[...], code, NUMPY)
        base = array.base
        while isinstance(base, sys.modules["numpy"].ndarray):
            base = base.base
        if base is not None and hasattr(base, "untyped_storage"):  # From `Tensor.numpy()`.
            self._protect(view, base, base)
        return view

    def _of_torch(self, tensor: Any) -> _core.View:
        torch = sys.modules["torch"]
        # Each question to PyTorch adds to a small message's latency, and this asks the fewest.
        if (
            self._blocks
            and type(tensor) is torch.Tensor
            and tensor.is_cpu
            and tensor.dtype in _codes_by_dtype  # DLPack gives some of the others a wrong type.
            and not (tensor.is_conj() or tensor.is_neg() or tensor.storage_offset())
        ):
            try:
                view = _core.view_of_capsule(torch.utils.dlpack.to_dlpack(tensor), TORCH)
            except (BufferError, RuntimeError):
                pass  # The long way can do more, or says why not.
            else:
                self._protect(view, tensor, tensor)
                return view
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError("a sparse or nested tensor cannot be transferred; send its parts")
        if tensor.is_conj() or tensor.is_neg():
            if self.writes:
                raise InvalidArgument("the destination is a conjugated or negated view")
            if self._lasts:
                raise InvalidArgument("it is a conjugated or negated view; resolve it first")
            tensor = tensor.resolve_conj().resolve_neg()
        gpu = -1
        if tensor.is_cuda:
            gpu = tensor.device.index
            if gpu not in self._torch_streams:
                add_torch_streams(torch, gpu)
                if not self._stream_given:
                    self._follow_torch_stream(torch, gpu)
        elif not tensor.is_cpu:
            raise InvalidArgument(f"the tensor is on {tensor.device}, not the host or CUDA")
        address = tensor.data_ptr()
        if address == tensor.storage_offset() * tensor.element_size() and tensor.numel() > 0:
            raise TypeError(
                f"this {type(tensor).__name__} has no memory of its own; pass its local tensor"
            )
        # An alias stays as it is even if the caller assigns to `data`.
        alias = tensor if self.writes or self._follows else tensor.detach()
        view = _core.view_of_address(
            address,
            _code_of_dtype(tensor.dtype),
            tensor.shape,
            tensor.stride(),
            gpu,
            False,
            TORCH,
            alias,
        )
        self._protect(view, tensor, alias)
        return view

    def _protect(self, view: _core.View, tensor: Any, alias: Any) -> None:
        """Holds a tensor's bytes, or else has its transfers fail once they have gone."""
        storage = tensor.untyped_storage()
        size, hold = storage.nbytes(), None
        if size >= (_SMALLEST_HELD if self._blocks else 1) and can_hold(tensor, storage):
            self._holds.append(hold := Hold(storage))
        # Held bytes are still right for a source whose tensor has moved on.
        follows = self.writes or self._follows
        watched = tensor if follows else alias
        # With a weak reference, `swap_tensors` refuses to take the watched object away.
        owners = watched, weakref.ref(watched), storage, hold
        watches = follows or hold is None
        view.protect(
            owners, self._name, watched._cdata, storage._cdata, storage.data_ptr(), size, watches
        )

    def _follow_torch_stream(self, torch: Any, gpu: int) -> None:
        handles = self._torch_streams
        handles[gpu] = current_stream_handle(torch, gpu)
        if not any(handles.values()):
            return  # Each GPU's default stream is waited for anyway.
        leader = next(each for each, handle in handles.items() if handle)
        for other in handles.keys() - {leader}:
            torch.cuda.current_stream(leader).wait_stream(torch.cuda.current_stream(other))
        self._follow(handles[leader])

    def _follow(self, handle: int) -> None:
        if self.stream not in (0, handle):
            raise InvalidArgument("the tensors are on different streams; choose one with stream=")
        self.stream = handle

    def _of_dlpack(self, tensor: Any) -> _core.View:
        options = {}
        if tensor.__dlpack_device__()[0] in _DLPACK_CUDA:
            # The producer has that stream wait for its own.
            options["stream"] = self.stream or _LEGACY_STREAM
            if not self._stream_given:
                self._follow(options["stream"])
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1), copy=False, **options)
        except TypeError:  # It is from before DLPack 1.
            capsule = tensor.__dlpack__(**options)
        return self._of_other_library(_core.view_of_capsule(capsule, OTHER))

    def _of_cuda_array(self, tensor: Any) -> _core.View:
        interface = tensor.__cuda_array_interface__
        typestr, (address, read_only) = interface["typestr"], interface["data"]
        size, strides = int(typestr[2:]), interface.get("strides") or ()
        code = _code_of_kind("" if typestr[0] == ">" else typestr[1], size, typestr)
        if interface.get("mask") is not None or any(stride % size for stride in strides):
            raise InvalidArgument("the array is masked, or strided by parts of an element")
        if interface.get("stream") and not self._stream_given:
            self._follow(interface["stream"])
        gpu = _core.gpu_at(address) if address else -1
        strides = tuple(stride // size for stride in strides)
        view = _core.view_of_address(
            address, code, tuple(interface["shape"]), strides, gpu, bool(read_only), OTHER, tensor
        )
        return self._of_other_library(view)

    def _of_other_library(self, view: _core.View) -> _core.View:
        if not self._stream_given:
            self._unordered.append(view)
        return view

    def _of_buffer(self, exporter: Any) -> _core.View:
        try:
            buffer = memoryview(exporter)
        except TypeError:
            raise NotATensorError(
                f"{type(exporter).__name__} is not a tensor: it has neither DLPack, the buffer "
                "protocol nor __cuda_array_interface__. Other values can go in meta="
            ) from None
        kind = _FORMAT_KINDS.get(buffer.format.lstrip("@=<"), "")
        return _core.view_of_buffer(
            buffer, _code_of_kind(kind, buffer.itemsize, repr(buffer.format)), OTHER
        )
