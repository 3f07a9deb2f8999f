"""Says where a worker's tensors lie in the whole ones."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import whole
from ._errors import InvalidArgument
from ._views import Viewer


@dataclass(frozen=True, eq=False)
class Shard:
    """A tensor that is a part of a larger one."""

    tensor: Any
    offset: Sequence[int]
    """Where its first element lies in the whole."""
    global_shape: Sequence[int]


def view_shards(tensors: Mapping[str, Any], viewer: Viewer) -> "list[_core.Placed]":
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"the tensors must be a dict, such as a model's state_dict(), not {type(tensors)}"
        )
    placed = []
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a dict of tensors needs str keys, not {name!r}")
        try:
            for tensor, offset, shape in _parts_of(value):
                placed.append((name, viewer.view(tensor), offset, shape))
        except (TypeError, InvalidArgument) as error:
            raise type(error)(f"{name!r}: {error}") from None
    return placed


def _parts_of(value: Any) -> Iterable[tuple[Any, tuple[int, ...], tuple[int, ...]]]:
    distributed = sys.modules.get("torch.distributed.tensor")
    shards: Iterable[Shard]
    if isinstance(value, Shard):
        shards = [value]
    elif isinstance(value, list | tuple) and all(isinstance(each, Shard) for each in value):
        shards = value
    elif isinstance(value, getattr(distributed, "DTensor", ())):
        shards = _shards_of_dtensor(value)
    else:
        return [(value, (), ())]
    return [
        (each.tensor, _dims(each.offset, "offset"), _dims(each.global_shape, "global_shape"))
        for each in shards
    ]


def _dims(numbers: Any, what: str) -> tuple[int, ...]:
    if not isinstance(numbers, Iterable):
        numbers = [numbers]
    return tuple(whole(number, f"each of {what}") for number in numbers)


def _shards_of_dtensor(tensor: Any) -> Iterator[Shard]:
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
        yield Shard(local.new_empty(expected), [0] * len(expected), tensor.shape)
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
        yield Shard(local[within], [part.start for part, _ in parts], tensor.shape)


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
