"""The model's tensors, and a rank's part of them."""

import math

import torch

import tensorferry as ferry

from . import cache

Tensors = dict[str, torch.Tensor]
ROWS, COLUMNS = 0, -1


def split(flat: torch.Tensor) -> Tensors:
    shapes = cache.shapes()
    pieces = torch.split(flat, [math.prod(shape) for shape in shapes.values()])
    return {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}


def stored(change: str, version: int) -> Tensors:
    """In float32. The file is mapped only while they are held."""
    path = str(cache.version_file(change, version))
    return split(torch.from_file(path, size=cache.elements(), dtype=torch.float32))


class Part:
    """One of `count` parts of every tensor, along `dim`."""

    def __init__(self, dim: int, number: int, count: int, dtype: torch.dtype) -> None:
        self._dim, self._number, self._count = dim, number, count
        self.tensors: Tensors = {}
        self.shards: dict[str, ferry.Shard] = {}
        for name, shape in cache.shapes().items():
            offset, own = [0] * len(shape), list(shape)
            offset[dim], own[dim] = self._range(shape[dim])
            self.tensors[name] = torch.zeros(own, dtype=dtype)
            self.shards[name] = ferry.Shard(self.tensors[name], offset, shape)
        # Tied, as in the model's state dict. Its bytes count once.
        self.shards["lm_head.weight"] = self.shards["transformer.wte.weight"]

    def _range(self, size: int) -> tuple[int, int]:
        start, stop = (size * each // self._count for each in (self._number, self._number + 1))
        return start, stop - start

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.narrow(self._dim, *self._range(whole.shape[self._dim]))

    def fill(self, wholes: Tensors) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(self.within(wholes[name]))
