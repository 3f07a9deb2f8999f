"""Says where a worker's tensors lie in the whole ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._common.arguments import whole
from .._errors import InvalidArgument
from .dtensor import is_dtensor, parts_of_dtensor
from .views import NotATensorError, Viewer

# Name, view, offset and global shape, as `_core` takes a shard.
ShardView = tuple[str, _core.View, tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Shard:
    """A tensor that is a part of a larger one."""

    tensor: Any
    offset: Sequence[int]
    """Where its first element lies in the whole."""
    global_shape: Sequence[int]


def view_shards(
    tensors: Mapping[str, Any], viewer: Viewer, skip_non_tensors: bool
) -> list[ShardView]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"the tensors must be a dict or a torch.nn.Module, not {type(tensors)}")
    placed = []
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a dict of tensors needs str keys, not {name!r}")
        if value is None:
            continue
        try:
            for tensor, offset, shape in _parts_of(value):
                placed.append((name, viewer.view_named(name, tensor), offset, shape))
        except NotATensorError as error:
            if not skip_non_tensors:
                raise TypeError(
                    f"{name!r}: {error}; skip_non_tensors=True leaves them out"
                ) from None
        except (TypeError, InvalidArgument) as error:
            raise type(error)(f"{name!r}: {error}") from None
    return placed


def local_tensors(tensors: Mapping[str, Any]) -> list[Any]:
    """This worker's tensors among the values that `view_shards` has taken."""
    parts = (tensor for value in tensors.values() for tensor, _, _ in _parts_of(value))
    kinds = "__dlpack__", "__cuda_array_interface__"
    return [part for part in parts if any(hasattr(part, kind) for kind in kinds)]


def _parts_of(value: Any) -> Iterable[tuple[Any, tuple[int, ...], tuple[int, ...]]]:
    shards: Iterable[Shard]
    if _core.is_plain(value):  # Quicker than the questions below.
        return [(value, (), ())]
    if isinstance(value, Shard):
        shards = [value]
    elif isinstance(value, list | tuple) and all(isinstance(each, Shard) for each in value):
        shards = value
    elif is_dtensor(value):
        shards = [Shard(part, offset, value.shape) for part, offset in parts_of_dtensor(value)]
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
