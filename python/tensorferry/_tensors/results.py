"""Turns what the library allocated into the sender's kind of tensor, without copying it."""

import functools
import importlib
from typing import Any

from .. import _core
from .torch_streams import add_torch_streams
from .views import DTYPES, NUMPY, OTHER


class Tensor:
    """A received tensor that is neither PyTorch's nor NumPy's. Pass it to any `from_dlpack`."""

    def __init__(self, native: _core.Tensor) -> None:
        self._native = native
        code, shape, self._gpu, _ = native.describe()
        self.shape: tuple[int, ...] = shape
        self.dtype: str = DTYPES[code]
        self.device: str = "cpu" if self._gpu < 0 else f"cuda:{self._gpu}"

    def __repr__(self) -> str:
        return f"<tensorferry.Tensor {self.dtype}{list(self.shape)} on {self.device}>"

    def __dlpack__(self, *, stream: object = None, **options: Any) -> Any:
        # Its bytes are in place, so no stream has to wait.
        return self._native.export(False).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self._gpu < 0 else (2, self._gpu)

    def memoryview(self) -> memoryview:
        """Its bytes in row-major order, if it is in host memory."""
        return memoryview(self._native.export(True))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = _as_numpy(self._native, self.dtype, self.shape, self._gpu)
        if array is None:
            raise TypeError(f"NumPy cannot hold {self!r}")
        return array.astype(dtype or array.dtype, copy=bool(copy))


@functools.cache
def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


@functools.cache
def _numpy_dtype(name: str) -> Any:
    numpy = _library("numpy")
    if numpy is None:
        return None
    if name == "bool" or hasattr(numpy, name):
        return numpy.dtype(name)
    return getattr(_library("ml_dtypes"), name, None)


def _as_numpy(native: _core.Tensor, name: str, shape: tuple[int, ...], gpu: int) -> Any:
    dtype = _numpy_dtype(name)
    if dtype is None or gpu >= 0:
        return None
    return _library("numpy").ndarray(shape, dtype, native.export(True))


def _as_torch(native: _core.Tensor, name: str, shape: tuple[int, ...], gpu: int) -> Any:
    torch = _library("torch")
    if gpu >= 0:
        if not torch.cuda.is_available():
            return None
        add_torch_streams(torch, gpu)
    dtype = getattr(torch, name, None)
    if dtype is None:
        return None
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu" if gpu < 0 else f"cuda:{gpu}")
    if gpu < 0:
        flat = torch.frombuffer(native.export(True), dtype=dtype)
    else:  # As bytes, because older versions know fewer of DLPack's types than of their own.
        flat = torch.from_dlpack(native.export(True).__dlpack__()).view(dtype)
    return flat.view(shape).detach()  # To autograd it is no view of anything.


def to_python(native: _core.Tensor, default_origin: int = OTHER, *, always: bool = False) -> Any:
    code, shape, gpu, origin = native.describe()
    origin = default_origin if origin == OTHER or always else origin
    result = None
    if origin != OTHER:
        convert = _as_numpy if origin == NUMPY and gpu < 0 else _as_torch
        result = convert(native, DTYPES[code], shape, gpu)
    return Tensor(native) if result is None else result


def to_graph_value(native: _core.Tensor) -> Any:
    """Defaults to NumPy, since a tensor that an op made came from neither PyTorch nor NumPy."""
    return to_python(native, NUMPY)
