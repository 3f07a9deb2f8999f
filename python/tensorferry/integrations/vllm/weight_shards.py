"""Takes one trainer rank's part of a version from one of vLLM's weight sources."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed.weight_transfer import ModuleSource, ParamMeta, Replicate

from ..._errors import InvalidArgument
from ..._tensors.shards import Shard


def shards_of(
    source: Any, rank: int, ranks: int, dtypes: Mapping[str, torch.dtype]
) -> dict[str, Shard]:
    """Ranks that hold the same part of several tensors take turns to publish it."""
    is_local = source.implements_iter_local()
    must_copy = not isinstance(source, ModuleSource)  # Others may use a tensor's memory again.
    metadata = {meta.name: (turn, meta) for turn, meta in enumerate(source.metadata)}
    shards = {}
    for name, tensor in source.iter_local() if is_local else source.iter_full():
        if name not in metadata:
            raise InvalidArgument(f"the weight source yields {name}, which its metadata lacks")
        turn, meta = metadata[name]
        box = _box_of(meta, is_local, rank, ranks, turn)
        if box is None or not all(box):
            continue
        if tensor.shape == meta.shape:  # FSDP leaves its root's parameters whole after a forward.
            tensor = tensor[tuple(slice(each.start, each.stop) for each in box)]
        if list(tensor.shape) != (expected := [len(each) for each in box]):
            raise InvalidArgument(
                f"the weight source yields {name} with the shape {list(tensor.shape)}, but its "
                f"metadata gives {expected}"
            )
        part = tensor.detach().to(dtypes[name], copy=must_copy)
        shards[name] = Shard(part, [each.start for each in box], meta.shape)
    return shards


def _box_of(
    meta: ParamMeta, is_local: bool, rank: int, ranks: int, turn: int
) -> list[range] | None:
    """This rank's range of each dimension, or None if it is another rank's turn."""
    owners = meta.owners or range(ranks)
    axes = [(len(owners), Replicate())]
    if is_local and meta.placements:
        axes = list(zip(meta.mesh_shape, meta.placements, strict=True))
    box = [range(extent) for extent in meta.shape]
    rest, inner = owners.index(rank), len(owners)
    for size, placement in axes:
        inner //= size
        coordinate, rest = divmod(rest, inner)
        if isinstance(placement, Replicate):
            if coordinate != turn % size:
                return None
        else:
            chunk = -(-len(box[placement.dim]) // size)
            box[placement.dim] = box[placement.dim][coordinate * chunk : (coordinate + 1) * chunk]
    return box
