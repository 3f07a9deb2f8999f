"""Says where the local part of a PyTorch DTensor lies in the whole."""

import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any

from .._errors import InvalidArgument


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
    for axis, groups in _splits(tensor):
        dim = tensor.placements[axis].dim
        held, ways = ranges[dim], mesh.size(axis)
        ranges[dim] = [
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


def _splits(tensor: Any) -> list[tuple[int, int]]:
    """The mesh axes that split the tensor, in the order in which `full_tensor` takes them to.

    Each comes with the number of groups that it splits one by one, which is mostly 1.
    """
    factors = {}
    for axis, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim"):
            factors[axis] = int(getattr(placement, "split_factor", 1))
        elif not placement.is_replicate():
            raise InvalidArgument(f"the DTensor is {placement!r}; redistribute it first")
    # Only the private spec has these two, and not in every release of PyTorch.
    stated = getattr(tensor._spec, "shard_order", None)
    encoded = getattr(tensor._spec, "use_strided_shard_as_shard_order", True)
    strided = any(factor > 1 for factor in factors.values())
    if strided and encoded and (order := _order_of_strided(tensor, factors)):
        return [(axis, 1) for axis in order]
    if stated and not strided:
        return [(axis, 1) for entry in stated for axis in entry.mesh_dims]
    return list(factors.items())


def _order_of_strided(tensor: Any, factors: dict[int, int]) -> list[int] | None:
    """FSDP splits what tensor parallelism has split, and its factor counts those earlier parts.

    Uneven parts differ from those of splitting in groups. None if no order gives the factors.
    """
    orders: dict[int, list[int]] = {}
    for axis, factor in reversed(factors.items()):
        order = orders.setdefault(tensor.placements[axis].dim, [])
        sizes = (tensor.device_mesh.size(each) for each in order)
        parts = list(itertools.accumulate(sizes, operator.mul, initial=1))
        if factor not in parts:
            return None
        order.insert(parts.index(factor), axis)
    return [axis for order in orders.values() for axis in order]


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
