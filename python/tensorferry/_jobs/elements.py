"""A job's elements, as sources yield them and as consumers and sinks get them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._tensors.views import Viewer, Views, as_tensor


@dataclass(frozen=True)
class Element:
    value: Any
    """A tensor, or a dict or tuple of them."""
    epoch: int
    task: int
    """Its task's place in the dataset."""
    index: int
    """Its own place in the task."""


# A tuple travels as a group with these names.
def _places(count: int) -> list[str]:
    return [f"[{place}]" for place in range(count)]


def _tensor(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else ()
    if any(hasattr(each, "__dlpack__") for each in listed):
        raise TypeError("an element cannot have a list of tensors inside it; stack or name them")
    for each in value, *listed:
        if each is None or isinstance(each, str | Mapping):
            raise TypeError(
                "an element is a tensor, or a flat dict or tuple of tensors and numbers, and "
                f"cannot hold a {type(each).__name__} there; text can go as bytes"
            )
    return as_tensor(value, None)


def view_element(value: Any, viewer: Viewer) -> Views:
    if isinstance(value, tuple) or (
        isinstance(value, list) and any(hasattr(each, "__dlpack__") for each in value)
    ):
        value = dict(zip(_places(len(value)), value, strict=True))
    if isinstance(value, Mapping):
        return viewer.view_dict({name: _tensor(each) for name, each in value.items()})
    return viewer.view(_tensor(value))


def element_value(tensors: Any, convert: Callable[[_core.Tensor], Any]) -> Any:
    if not isinstance(tensors, dict):
        return convert(tensors)
    if "[0]" in tensors and tensors.keys() == set(places := _places(len(tensors))):
        return tuple(convert(tensors[place]) for place in places)
    return {name: convert(tensor) for name, tensor in tensors.items()}
