"""Turns what the library allocated into the sender's kind of tensor, without copying it.

The extension makes NumPy's and PyTorch's host tensors, and calls here for the rest.
"""

import functools
import importlib
from typing import Any

from .. import _core
from .streams import add_torch_streams
from .views import DTYPES, NUMPY, OTHER, TORCH


class Tensor:
    """A received tensor that is neither PyTorch's nor NumPy's. Pass it to any `from_dlpack`."""

    def __init__(self, native: _core.Tensor) -> None:
        self._native = native
        code, shape, self._gpu = native.describe()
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
        if self._gpu >= 0 or _dtype_in(NUMPY, self.dtype) is None:
            raise TypeError(f"NumPy cannot hold {self!r}")
        array = _core.to_python(self._native, NUMPY, True)
        return array.astype(dtype or array.dtype, copy=bool(copy))


@functools.cache
def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _dtype_in(library: int, name: str) -> Any:
    """None if the library is missing, or lacks that type."""
    if library == TORCH:
        return getattr(_library("torch"), name, None)
    numpy = _library("numpy")
    if numpy is None:
        return None
    if name == "bool" or hasattr(numpy, name):
        return numpy.dtype(name)
    scalar = getattr(_library("ml_dtypes"), name, None)
    return None if scalar is None else numpy.dtype(scalar)


def _other_result(native: _core.Tensor, library: int) -> Any:
    """On a GPU, NumPy's tensors become PyTorch's too."""
    code, shape, gpu = native.describe()
    torch = _library("torch") if gpu >= 0 and library != OTHER else None
    if torch is None or not torch.cuda.is_available():
        return Tensor(native)
    add_torch_streams(torch, gpu)
    dtype = _dtype_in(TORCH, DTYPES[code])
    if dtype is None:
        return Tensor(native)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=f"cuda:{gpu}")
    # As bytes, because older versions know fewer of DLPack's types than of their own.
    flat = torch.from_dlpack(native.export(True).__dlpack__()).view(dtype)
    return flat.view(shape).detach()  # To autograd it is no view of anything.


def to_python(native: _core.Tensor, default_origin: int = OTHER, *, always: bool = False) -> Any:
    return _core.to_python(native, default_origin, always)


def to_graph_value(native: _core.Tensor) -> Any:
    """Defaults to NumPy, since a tensor that an op made came from neither PyTorch nor NumPy."""
    return _core.to_python(native, NUMPY, False)


_core.set_result_hooks(_dtype_in, _other_result)
