"""Describes callers' tensors to the library, without copying them.

`_core.Viewer` does that for NumPy and PyTorch, and calls here for other libraries' tensors.
"""

import contextlib
import importlib
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _core
from .._errors import InvalidArgument
from .streams import LEGACY_STREAM, Streams

# As tensorferry::Origin.
OTHER, NUMPY, TORCH = range(3)

DTYPES = _core.dtype_names()  # Indexed by tensorferry::DType.
_CODES = {name: code for code, name in enumerate(DTYPES)}
_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_FORMAT_KINDS = (
    {"?": "b", "Zf": "c", "Zd": "c", "Zg": "c"}
    | dict.fromkeys("bhilqn", "i")
    | dict.fromkeys("cBHILQN", "u")
    | dict.fromkeys("efdg", "f")
)
_DLPACK_CUDA = 2, 13

Viewer = _core.Viewer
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
    return _code(str(dtype).removeprefix("torch."), dtype)


def dtype_name(dtype: Any) -> str:
    """From a name, or a type of PyTorch, NumPy or ml_dtypes."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").removesuffix("_")
    if name not in _CODES:
        raise InvalidArgument(f"{dtype!r} is not a dtype, such as 'float32' or torch.bfloat16")
    return name


def dtype_code(dtype: Any) -> int:
    return _CODES[dtype_name(dtype)]


def dtype_and_library(dtype: Any) -> tuple[int, int]:
    """Its code, and TORCH for one of PyTorch's or else NUMPY. It may be any that NumPy takes."""
    if str(dtype).startswith("torch."):
        return dtype_code(dtype), TORCH
    with contextlib.suppress(ImportError, TypeError, ValueError, SyntaxError):
        if dtype is not None:  # Which to NumPy is float64.
            dtype = importlib.import_module("numpy").dtype(dtype)
    return dtype_code(dtype), NUMPY


def as_tensor(value: Any, dtype: str | None) -> Any:
    """Makes an array of Python's own numbers and lists, and leaves anything else."""
    if type(value) not in (bool, int, float, complex, list, tuple):
        return value
    return importlib.import_module("numpy").asarray(value, dtype)


def one_for_each_stream(tensors: Iterable[Any]) -> list[Any]:
    """One tensor for each library and GPU, which is all that `stream_of` needs."""
    by_device = {(type(each), str(getattr(each, "device", ""))): each for each in tensors}
    return [tensor for (_, device), tensor in by_device.items() if device != "cpu"]


def stream_of(tensors: list[Any], stream: object) -> int:
    """The stream that a call must now wait for, if its tensors were viewed earlier."""
    viewer = Viewer(stream, writes=False, blocks=True)
    for tensor in tensors:
        viewer.view(tensor)
    return viewer.stream


def _view_other(tensor: Any, streams: Streams) -> _core.View:
    if hasattr(tensor, "__dlpack__"):
        return _of_dlpack(tensor, streams)
    if hasattr(tensor, "__cuda_array_interface__"):
        return _of_cuda_array(tensor, streams)
    return _of_buffer(tensor)


def _of_dlpack(tensor: Any, streams: Streams) -> _core.View:
    options = {}
    if tensor.__dlpack_device__()[0] in _DLPACK_CUDA:
        # The producer has that stream wait for its own.
        options["stream"] = streams.handle or LEGACY_STREAM
        if not streams.given:
            streams.follow(options["stream"])
    try:
        capsule = tensor.__dlpack__(max_version=(1, 1), copy=False, **options)
    except TypeError:  # It is from before DLPack 1.
        capsule = tensor.__dlpack__(**options)
    return streams.add_other(_core.view_of_capsule(capsule))


def _of_cuda_array(tensor: Any, streams: Streams) -> _core.View:
    interface = tensor.__cuda_array_interface__
    typestr, (address, read_only) = interface["typestr"], interface["data"]
    size, strides = int(typestr[2:]), interface.get("strides") or ()
    code = _code_of_kind("" if typestr[0] == ">" else typestr[1], size, typestr)
    if interface.get("mask") is not None or any(stride % size for stride in strides):
        raise InvalidArgument("the array is masked, or strided by parts of an element")
    if interface.get("stream") and not streams.given:
        streams.follow(interface["stream"])
    gpu = _core.gpu_at(address) if address else -1
    strides = tuple(stride // size for stride in strides)
    view = _core.view_of_address(
        address, code, tuple(interface["shape"]), strides, gpu, bool(read_only), tensor
    )
    return streams.add_other(view)


def _of_buffer(exporter: Any) -> _core.View:
    try:
        buffer = memoryview(exporter)
    except TypeError:
        raise NotATensorError(
            f"{type(exporter).__name__} is not a tensor: it has neither DLPack, the buffer "
            "protocol nor __cuda_array_interface__. Other values can go in meta="
        ) from None
    kind = _FORMAT_KINDS.get(buffer.format.lstrip("@=<"), "")
    return _core.view_of_buffer(buffer, _code_of_kind(kind, buffer.itemsize, repr(buffer.format)))


_core.set_view_hooks(_code_of_dtype, _view_other, Streams, Mapping)
