"""Views a worker's cache as a pool, and finds its share of another tensor-parallel size's."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import pair_shards
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..._errors import InvalidArgument
from ..._sessions.remote_pool import RemotePool
from .kv_messages import Owners


@dataclass(frozen=True)
class Part:
    """A component of a layer, such as its keys and values, or a recurrent state.

    Its view is of bytes, and begins with blocks and then the kernel's blocks within each. The other
    dimensions are in the order of memory, so that adjacent bytes move together.
    """

    group: int
    view: torch.Tensor
    head_dim: int
    """The dimension that tensor parallelism splits."""


@dataclass
class Piece:
    """What one read takes from one prefill worker."""

    owner: str
    group: int
    slices: dict[int, tuple[int, int]]
    out: dict[str, torch.Tensor]

    @functools.cached_property
    def block_bytes(self) -> int:
        return sum(view[0].numel() for view in self.out.values())


def split_cache(caches: Mapping[str, torch.Tensor], cache_config: Any) -> dict[str, Part]:
    """The layers' specs say how their pages divide, so this knows no back end's format."""
    order = KVCacheLayout[cache_config.kv_cache_layout].layer_view_order
    parts = {}
    for group, described in enumerate(cache_config.transfer_groups):
        for layer, spec in described.kv_cache_specs.items():
            if described.host_resident or not spec.has_layer_views:
                raise InvalidArgument(f"Tensorferry cannot move {layer}, a {type(spec).__name__}")
            if isinstance(spec, MambaSpec):
                heads_first = is_conv_state_dim_first()
            else:
                heads_first = order.index(1) < order.index(2)
            pages = caches[layer].view(torch.uint8)
            # Each view is [blocks, heads, states, ..., bytes].
            for component, view in spec.slice_for_tp_transfer(pages).items():
                ordered = view.movedim(2, -2 if heads_first else 1)
                parts[f"{group}:{layer}:{component}"] = Part(
                    group,
                    ordered.unflatten(0, (cache_config.num_blocks, -1)),
                    2 if heads_first else 3,
                )
    return parts


def find_peers(rank: int, size: int, their_size: int) -> range:
    """The tensor-parallel ranks of prefill that a rank of decode reads from."""
    return range(rank * their_size // size, -(-(rank + 1) * their_size // size))


def plan_reads(
    parts: Mapping[str, Part],
    rank: int,
    size: int,
    owners: Owners,
    pools: Mapping[str, RemotePool],
) -> list[Piece]:
    """`pools` has those of `find_peers`, in every pipeline stage."""
    pieces: dict[object, Piece] = {}
    for name, part in parts.items():
        stage, shape = _find_part(name, owners, pools)
        dim, ours = part.head_dim, tuple(part.view.shape)
        if shape[1:dim] + shape[dim + 1 :] != ours[1:dim] + ours[dim + 1 :]:
            raise InvalidArgument(
                f"a block of {name} has the shape {shape[1:]} in bytes at the prefill server, and "
                f"{ours[1:]} here; only the number of heads may differ"
            )
        for peer, start, their_start, count in _pair_heads(
            ours[dim], rank, size, shape[dim], len(stage)
        ):
            slices = {} if count == shape[dim] else {dim: (their_start, their_start + count)}
            key = stage[peer], part.group, start, *slices.items()
            piece = pieces.setdefault(key, Piece(stage[peer], part.group, slices, {}))
            piece.out[name] = part.view.narrow(dim, start, count)
    return list(pieces.values())


def _find_part(
    name: str, owners: Owners, pools: Mapping[str, RemotePool]
) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The pipeline stage that has it, and its shape there."""
    for owner, pool in pools.items():
        if name in pool.layers:
            return next(stage for stage in owners if owner in stage), pool.layers[name].shape
    raise InvalidArgument(f"the prefill server's cache has no {name}")


@functools.cache
def _pair_heads(
    heads: int, rank: int, size: int, their_heads: int, their_size: int
) -> list[tuple[int, int, int, int]]:
    """Each run of heads to read: its rank there, its start here and there, and its length."""
    ours, theirs = ({"": torch.empty(1, count, device="meta")} for count in (heads, their_heads))
    try:
        pairs = pair_shards(ours, size, rank, theirs, their_size, receiving=True)
    except NotImplementedError:
        raise InvalidArgument(
            f"the prefill server's {their_size} ranks of {their_heads} heads do not divide among "
            f"{size} ranks of {heads}"
        ) from None
    return [
        (peer, here.storage_offset(), there.storage_offset(), here.numel())
        for peer, runs in pairs.items()
        for here, there in runs
    ]
