"""Says where the local part of a PyTorch DTensor lies in the whole."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from ._errors import InvalidArgument


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def parts_of_dtensor(tensor: Any) -> Iterator[tuple[Any, list[int]]]:
    """Views of this rank's local tensor, each with its offset in the whole."""
    mesh = tensor.device_mesh
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        return  # This rank is not in its mesh.
    # For each dimension, the ranges of the whole that the local tensor has, end to end.
    ranges = [[range(extent)] for extent in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise InvalidArgument(f"the DTensor is {placement!r}; redistribute it first")
        held, ways = ranges[placement.dim], mesh.size(axis)
        groups = getattr(placement, "split_factor", 1)
        if groups > 1 and sum(map(len, held)) % (groups * ways):
            raise InvalidArgument(
                "the DTensor is both strided and uneven; give its parts as Shards"
            )
        ranges[placement.dim] = [
            part
            for group in range(groups)
            for part in _chunk(_chunk(held, groups, group), ways, coordinates[axis])
        ]

    local = tensor.detach().to_local()
    if hasattr(local, "wait"):  # A collective may still be filling it.
        local = local.wait()
    expected = [sum(map(len, held)) for held in ranges]
    if 0 in expected and local.numel() == 0:
        yield local.new_empty(expected), [0] * len(expected)
        return
    if list(local.shape) != expected:
        raise InvalidArgument(
            f"the DTensor's local shape is {list(local.shape)}, but its placements give "
            f"{expected}; give its part as a Shard"
        )
    starts = [itertools.accumulate(map(len, held), initial=0) for held in ranges]
    placed = [
        list(zip(held, start, strict=False)) for held, start in zip(ranges, starts, strict=True)
    ]
    for parts in itertools.product(*placed):
        within = tuple(slice(start, start + len(part)) for part, start in parts)
        yield local[within], [part.start for part, _ in parts]


def _chunk(ranges: list[range], count: int, index: int) -> list[range]:
    """As `torch.chunk`, of the ranges laid end to end."""
    size = -(-sum(map(len, ranges)) // count)
    start = size * index
    parts = []
    for each in ranges:
        if part := each[max(start, 0) : max(start + size, 0)]:
            parts.append(part)
        start -= len(each)
    return parts
