"""A PyTorch training state as a nested value, from which it comes back with its types.

A nested value keeps only dicts, lists and tuples, and `load_state_dict` needs more: a module reads
its version from an OrderedDict's attribute, and a scheduler takes a Counter as it comes. So each
other type becomes a tuple that begins with a tag. Decoding imports nothing, and calls no class
that a peer has named.
"""

import collections
import dataclasses
import enum
import gc
import io
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from .._errors import FailedPrecondition
from .._tensors.paths import MAX_DEPTH, PLAIN_TYPES, Walk, plain_key, shown

_SMALL = 1024  # Longer `bytes` go as a tensor, since a structure holds only 16 MiB.
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_FACTORIES = {str(kind): kind for kind in (None, dict, list, set, int, float)}


def encode(value: Any, path: str = "", depth: int = 0) -> Any:
    """Raises a TypeError that gives the path of whatever cannot travel. It copies no tensor."""
    if depth > MAX_DEPTH:
        raise TypeError(f"{shown(path)} contains itself, or is nested too deeply")

    def items(values: Iterable[Any]) -> list[Any]:
        return [encode(each, f"{path}[{i}]", depth + 1) for i, each in enumerate(values)]

    def entries(mapping: Any) -> dict[Any, Any]:
        return {
            key: encode(each, Walk.below(path, plain_key(key, path)), depth + 1)
            for key, each in mapping.items()
        }

    kind = type(value)
    if kind in (bytearray, io.BytesIO) or (kind is bytes and len(value) > _SMALL):
        data = value.getvalue() if kind is io.BytesIO else value
        position = value.tell() if kind is io.BytesIO else 0
        return kind.__name__, np.frombuffer(data, np.uint8), position
    if kind in PLAIN_TYPES or kind is np.ndarray:
        return value
    if kind in (torch.Tensor, torch.nn.Parameter):
        return value.detach()
    if kind is DTensor:
        return _encode_dtensor(value, path)
    if kind is dict:
        return entries(value)
    if kind is list:
        return items(value)
    if kind in _COLLECTIONS.values():
        return kind.__name__, items(value)
    if kind is collections.OrderedDict:
        return "OrderedDict", entries(value), entries(vars(value))
    if kind is collections.Counter:
        return "Counter", entries(value)
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", entries(value), str(value.default_factory)
    if kind is collections.deque:
        return "deque", items(value), value.maxlen
    if kind in (torch.dtype, torch.device):
        return kind.__name__, str(value).removeprefix("torch.")
    if isinstance(value, np.number | np.bool_):
        return "scalar", np.asarray(value)
    name = [kind.__module__, kind.__qualname__]
    if _loaded_class(name) is kind:
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return "Enum", name, value.name
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return "namedtuple", name, items(value)
        if dataclasses.is_dataclass(kind):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}
            return "dataclass", name, entries(getattr(value, "__dict__", {}) | fields)
    raise TypeError(
        f"{shown(path)} is a {'.'.join(name)}, and nothing is pickled; give its contents as "
        "tensors, numbers, strings and containers of those"
    )


class Decoder:
    """Undoes `encode`. DTensors get this process's own meshes, and keep their local tensors."""

    def __init__(self, meshes: Iterable[DeviceMesh] = ()) -> None:
        self._candidates = list(meshes)
        self._meshes: dict[str, DeviceMesh] = {}

    def decode(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self.decode(each) for key, each in value.items()}
        if type(value) is list:
            return [self.decode(each) for each in value]
        if type(value) is tuple:
            return self._build([self.decode(each) for each in value])
        return value

    def _build(self, parts: list[Any]) -> Any:
        match parts:
            case ["DTensor", local, mesh, *layout]:
                spec = _spec(self._mesh(mesh), local.dtype, *layout)
                return DTensor(local, spec, requires_grad=False)
            case [tag, items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](items)
            case ["OrderedDict", entries, attributes]:
                return _with_attributes(collections.OrderedDict(entries), attributes)
            case ["Counter", entries]:
                return collections.Counter(entries)
            case ["defaultdict", entries, factory]:
                return collections.defaultdict(_FACTORIES[factory], entries)
            case ["deque", items, limit]:
                return collections.deque(items, limit)
            case ["bytes", data, _]:
                return bytes(data)
            case ["bytearray", data, _]:
                return bytearray(data)
            case ["BytesIO", data, position]:
                file = io.BytesIO(data)
                file.seek(position)
                return file
            case ["dtype", name] if isinstance(vars(torch).get(name), torch.dtype):
                return getattr(torch, name)
            case ["device", name]:
                return torch.device(name)
            case ["scalar", array]:
                return array[()]
            case ["Enum", name, member] if isinstance(kind := _loaded_class(name), enum.EnumMeta):
                return kind[member]
            case ["namedtuple", name, items] if hasattr(kind := _loaded_class(name), "_fields"):
                return tuple.__new__(kind, items)
            case ["dataclass", name, fields] if dataclasses.is_dataclass(_loaded_class(name)):
                return _with_attributes(object.__new__(_loaded_class(name)), fields)
        raise FailedPrecondition(
            f"the state has the {parts[0]} {parts[1]!s:.200}, which this process has not imported"
        )

    def _mesh(self, description: str) -> DeviceMesh:
        if description not in self._meshes:
            # PyTorch keeps no list of meshes, and making one would need the other ranks.
            self._candidates = self._candidates or [
                each for each in gc.get_referrers(DeviceMesh) if type(each) is DeviceMesh
            ]
            found = {each for each in self._candidates if _describe(each) == description}
            if len(found) != 1:
                raise FailedPrecondition(
                    f"the state has a DTensor on the mesh {description}, and this process has "
                    f"{len(found)} such meshes; shard all replicas alike, or pass `meshes=`"
                )
            self._meshes[description] = found.pop()
        return self._meshes[description]


def _with_attributes(instance: Any, attributes: dict[str, Any]) -> Any:
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def _loaded_class(name: list[str]) -> Any:
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _describe(mesh: DeviceMesh) -> str:
    return f"{mesh.device_type} {mesh.mesh.tolist()} named {mesh.mesh_dim_names}"


def _encode_dtensor(tensor: DTensor, path: str) -> tuple[Any, ...]:
    placements = [
        [getattr(each, name, None) for name in ("dim", "split_factor", "reduce_op")]
        for each in tensor.placements
    ]
    layout = placements, list(tensor.shape), list(tensor.stride())
    if _spec(tensor.device_mesh, tensor.dtype, *layout) != tensor._spec:
        raise TypeError(
            f"{shown(path)} is a DTensor with unusual placements, {tensor._spec}; redistribute it"
        )
    local = tensor.to_local()
    if hasattr(local, "wait"):  # A collective may still be filling it.
        local = local.wait()
    return "DTensor", encode(local, path), _describe(tensor.device_mesh), *layout


def _spec(
    mesh: DeviceMesh, dtype: torch.dtype, placements: list[Any], shape: list[int], stride: list[int]
) -> DTensorSpec:
    meta = TensorMeta(torch.Size(shape), tuple(stride), dtype)
    return DTensorSpec(mesh, tuple(_placement(*each) for each in placements), meta)


def _placement(dim: int | None, split_factor: int | None, reduce_op: str | None) -> Any:
    if dim is None:
        return Replicate() if reduce_op is None else Partial(reduce_op)
    return Shard(dim) if split_factor is None else _StridedShard(dim, split_factor=split_factor)
