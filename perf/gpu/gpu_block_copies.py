"""The baseline for scattered blocks: one `cuMemcpyAsync` for each."""

import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Sequence

import torch


@functools.cache
def _function(library: str | None, name: str) -> Callable[..., int]:
    function = getattr(ctypes.PyDLL(library), name)  # PyDLL saves releasing the GIL.
    function.argtypes = [ctypes.c_uint64] * 4
    return function  # type: ignore[no-any-return]


def _addresses(cache: torch.Tensor, index: Sequence[int]) -> list[int]:
    starts = [layer.data_ptr() for layer in cache]
    size = cache.stride(1)
    return [start + block * size for start in starts for block in index]


class BlockCopies:
    """Copies blocks between byte tensors of layers, blocks and bytes, on the current stream."""

    def __init__(
        self,
        source: torch.Tensor,
        index: Sequence[int],
        out: torch.Tensor,
        out_index: Sequence[int],
    ) -> None:
        self._sources, self._targets = _addresses(source, index), _addresses(out, out_index)
        self._size = source.shape[2]

    def queue(self) -> None:
        if code := self._call_for_each(_function("libcuda.so.1", "cuMemcpyAsync")):
            raise RuntimeError(f"cuMemcpyAsync gave the CUDA error {code}")

    def overhead(self) -> float:
        """The seconds of `queue` that are Python's: the same calls, of a function that is free.

        If the GPU is slower than the calls, subtracting them makes the baseline look too quick.
        """
        began = time.perf_counter()
        self._call_for_each(_function(None, "labs"))  # It ignores the other three arguments.
        return time.perf_counter() - began

    def _call_for_each(self, function: Callable[..., int]) -> int:
        size = itertools.repeat(self._size)
        stream = itertools.repeat(torch.cuda.current_stream().cuda_stream)
        return max(map(function, self._targets, self._sources, size, stream))
