"""A job's elements, as sources yield them and as consumers and sinks get them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._tensors.nested import flatten, rebuild
from .._tensors.paths import MAX_DEPTH, entries_of, is_name, is_tensor
from .._tensors.views import Viewer, Views, as_tensor


@dataclass(frozen=True)
class Element:
    value: Any
    """What its source yielded."""
    epoch: int
    task: int
    """Its task's place in the dataset."""
    index: int
    """Its own place in the task."""


# A tuple travels as a group with these names.
def _places(count: int) -> list[str]:
    return [f"[{place}]" for place in range(count)]


def _may_be_array(items: Any) -> bool:
    """Rules out what NumPy must not try, such as a list that contains itself twice."""
    if any(hasattr(each, "__dlpack__") or isinstance(each, str | Mapping | None) for each in items):
        return False
    count = 1
    for _ in range(MAX_DEPTH):
        if not isinstance(items, list | tuple) or not items:
            return count < 1 << 32
        count, items = count * len(items), items[0]
    return False


def _tensor(value: Any) -> Any:
    """The tensor that a flat element has for it, or None."""
    if _core.is_plain(value):
        return value
    if isinstance(value, Mapping) or (isinstance(value, list | tuple) and not _may_be_array(value)):
        return None
    try:
        made = as_tensor(value, None)
    except (ImportError, ValueError, TypeError, RuntimeError):  # No NumPy, or a ragged list.
        return None
    if made is value:
        return value if is_tensor(value) else None
    return None if made.dtype.kind in "OSU" else made


def _flat(value: Any) -> Any:
    """A tensor or a dict of them, in which numbers have become arrays. None if it is nested."""
    if isinstance(value, tuple) or (
        isinstance(value, list) and any(hasattr(each, "__dlpack__") for each in value)
    ):
        value = dict(zip(_places(len(value)), value, strict=True))
    if not isinstance(value, Mapping):
        return _tensor(value)
    tensors = {}
    for name, each in entries_of(value).items():
        if not is_name(name) or (tensor := _tensor(each)) is None:
            return None
        tensors[name] = tensor
    return tensors


def view_element(value: Any, viewer: Viewer) -> tuple[Views, bytes]:
    """Its tensors, and its structure unless it is flat."""
    flat = _flat(value)
    tensors, structure = flatten(value) if flat is None else (flat, b"")
    views = viewer.view_dict(tensors) if isinstance(tensors, dict) else viewer.view(tensors)
    return views, structure


def element_value(tensors: Any, convert: Callable[[_core.Tensor], Any]) -> Any:
    """From a tensor, a dict of them, or such a dict and a structure."""
    if isinstance(tensors, tuple):
        group, structure = tensors
        return rebuild({name: convert(tensor) for name, tensor in group.items()}, structure)
    if not isinstance(tensors, dict):
        return convert(tensors)
    if "[0]" in tensors and tensors.keys() == set(places := _places(len(tensors))):
        return tuple(convert(tensors[place]) for place in places)
    return {name: convert(tensor) for name, tensor in tensors.items()}
