"""Packs a stream of named PyTorch tensors into flat buffers of bytes, and finds them there."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._errors import InvalidArgument
from .._tensors.dtensor import is_dtensor

_ALIGNMENT = 16  # That of the widest dtype.

Index = list[Any]
"""Each tensor's name, dtype, shape and offset, as plain values."""


class Buffers:
    """Two buffers that take turns, so that one is filled while the other is used."""

    def __init__(self, device: torch.device, bucket_size: int) -> None:
        self._device = device
        self.bucket_size = bucket_size
        self._buffers: list[torch.Tensor] = []

    def take(self, size: int) -> torch.Tensor:
        """It overwrites what was taken before last."""
        if len(self._buffers) == 2 and len(self._buffers[0]) >= size:
            self._buffers.reverse()
        else:
            del self._buffers[:-1]
            # PyTorch would keep each outgrown buffer, on a GPU that the inference server needs.
            capacity = max(size, self.bucket_size)
            self._buffers.append(torch.empty(capacity, dtype=torch.uint8, device=self._device))
        return self._buffers[-1][:size]


def pack(
    weights: Iterable[tuple[str, torch.Tensor]], buffers: Buffers, float32_as: torch.dtype
) -> Iterator[tuple[Index, torch.Tensor]]:
    """A tensor that is larger than a bucket goes alone. Each is copied before the next is made."""
    index: Index = []
    bucket, used = torch.empty(0), 0
    for name, weight in weights:
        if is_dtensor(weight):
            raise InvalidArgument(f"the weight {name!r} is a DTensor; give its `full_tensor()`")
        dtype = float32_as if weight.dtype == torch.float32 else weight.dtype
        size = weight.numel() * dtype.itemsize
        padded = size + -size % _ALIGNMENT
        if index and used + padded > len(bucket):
            yield index, bucket[:used]
            index = []
        if not index:
            bucket, used = buffers.take(max(buffers.bucket_size, padded)), 0
        entry = name, str(dtype).removeprefix("torch."), list(weight.shape), used
        _view(bucket, *entry[1:]).copy_(weight.detach())
        if padded > size:
            bucket[used + size : used + padded] = 0
        index.append(entry)
        used += padded
    if index:
        yield index, bucket[:used]


def unpack(index: Index, bucket: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    for name, *place in index:
        yield name, _view(bucket, *place)


def _view(bucket: torch.Tensor, dtype_name: str, shape: list[int], offset: int) -> torch.Tensor:
    dtype = getattr(torch, dtype_name)
    size = torch.Size(shape).numel() * dtype.itemsize
    return bucket[offset : offset + size].view(dtype).view(shape)
