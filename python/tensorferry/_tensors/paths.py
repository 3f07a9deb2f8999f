"""Walks a nested value: what each part is, what its tensors are named, and the limits."""

import dataclasses
import enum
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .. import _core
from .._errors import InvalidArgument
from .modules import is_module

MAX_DEPTH = 100
MAX_VALUES = 1 << 20
MAX_NAME_SIZE = 4096  # As in base/limits.h.

IsTensor = Callable[[Any], bool]

_SURROGATE = re.compile("[\ud800-\udfff]")
_SIMPLE_KEY = re.compile("[^][/\0-\x1f\ud800-\udfff]+")


class Kind(enum.Enum):
    PLAIN = enum.auto()
    TENSOR = enum.auto()
    MAPPING = enum.auto()
    DATACLASS = enum.auto()
    MODULE = enum.auto()
    SEQUENCE = enum.auto()


PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_KINDS: dict[type, Kind] = {list: Kind.SEQUENCE, tuple: Kind.SEQUENCE, dict: Kind.MAPPING}


def is_tensor(value: Any) -> bool:
    """Whether a `Viewer` takes it for one. It does take `bytes`, and NumPy's scalars."""
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return not isinstance(value, str)  # NumPy's has a buffer.


def is_lone_tensor(value: Any, also_tensor: IsTensor | None) -> bool:
    """Unlike `is_tensor`, it rules out a mapping that passes for one."""
    if _core.is_plain(value) or (also_tensor is not None and also_tensor(value)):
        return True
    return not isinstance(value, Mapping) and is_tensor(value)


def is_name(key: Any) -> bool:
    """Whether a key can be a tensor's name as it is."""
    return isinstance(key, str) and (key.isascii() or not _SURROGATE.search(key))


def entries_of(value: Any) -> dict[Any, Any]:
    """Of a mapping or a dataclass."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, Mapping):
        # A TensorDict iterates over its rows, and its `items` wraps what is no tensor.
        return {key: value[key] for key in value.keys()}  # noqa: SIM118
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def shown(path: str) -> str:
    """A path, for an error."""
    return repr(path if len(path) <= 200 else path[:200] + "...") if path else "the value"


def plain_key(key: Any, path: str, depth: int = 0) -> Any:
    """The key without its subclasses, such as an enum's, which would print in their own way."""
    if type(key) in (str, int, bool, bytes, type(None)):
        return key
    if isinstance(key, tuple) and depth < MAX_DEPTH:
        return tuple(plain_key(each, path, depth + 1) for each in key)
    if isinstance(key, str | int | float | bytes) and key == key:  # Nothing could look up a NaN.
        return plain_value(key)
    raise TypeError(
        f"{shown(path)} has a key of type {type(key).__name__}; a key is a str, int, float other "
        f"than NaN, bool, None or bytes, or a tuple of those up to {MAX_DEPTH} deep"
    )


def plain_value(value: Any) -> Any:
    """What an instance of a subclass of str, bytes or a number holds."""
    if isinstance(value, str):
        return str.__str__(value)
    kind: Any = next(each for each in (int, float, complex, bytes) if isinstance(value, each))
    return kind(value)


class Walk:
    """One pass over a value, which gathers its tensors by name.

    A path is like `state[0]/exp_avg`. A str key follows a slash, and an index or any other key is
    in brackets, as is a str that could be mistaken for something else.
    """

    def __init__(self, also_tensor: IsTensor | None) -> None:
        self.tensors: dict[str, Any] = {}
        self._also_tensor = also_tensor
        self._values = 0
        self._top_keys: Collection[Any] = ()

    def kind_of(self, value: Any, path: str) -> Kind:
        if self._also_tensor is None and (kind := _KINDS.get(type(value))):
            return kind  # Quicker than the questions below.
        if _core.is_plain(value):
            return Kind.TENSOR
        if isinstance(value, str | bytes) or type(value) in PLAIN_TYPES:
            return Kind.PLAIN
        if self._also_tensor is not None and self._also_tensor(value):
            return Kind.TENSOR
        if isinstance(value, list | tuple):
            return Kind.SEQUENCE
        if isinstance(value, dict | Mapping):
            return Kind.MAPPING
        if is_module(value):
            return Kind.MODULE
        if is_tensor(value):
            return Kind.TENSOR
        if isinstance(value, int | float | complex):
            return Kind.PLAIN
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return Kind.DATACLASS
        raise TypeError(
            f"{shown(path)}: {type(value).__name__} is not a tensor, dict, list, tuple, dataclass, "
            "number, str, bytes or None, and nothing is pickled"
        )

    def enter(self, parts: Collection[Any], path: str, depth: int) -> None:
        """Call it with a container's items, or a dict of its entries, before walking them."""
        if depth >= MAX_DEPTH:
            raise InvalidArgument(
                f"{shown(path)} contains itself, or is nested too deeply; the limit is {MAX_DEPTH} "
                "levels"
            )
        self.count(len(parts), path)
        if depth == 0 and isinstance(parts, dict):
            self._top_keys = parts

    def count(self, values: int, path: str) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise InvalidArgument(
                f"there are too many values, by {shown(path)}; the limit is {MAX_VALUES}, so put "
                "long lists of numbers in tensors"
            )

    @staticmethod
    def below(path: str, key: Any) -> str:
        """The path of the entry with this plain key."""
        if type(key) is str and _SIMPLE_KEY.fullmatch(key):
            path = f"{path}/{key}" if path else key
        else:
            try:
                path = f"{path}[{key!a}]"
            except ValueError:  # Python prints no int of thousands of digits.
                path = f"{path}[{'9' * MAX_NAME_SIZE}]"
        return path[: MAX_NAME_SIZE + 1]  # Too long for a tensor, but others may lie below it.

    def add_tensor(self, tensor: Any, path: str, top_key: Any = None) -> str:
        """Returns its name. A key of the outermost dict is that, and others make way for it."""
        if top_key is not None and is_name(top_key):
            name: str = top_key
        else:
            name = path
            while name in self._top_keys:
                name += "[]"
        if len(name) > MAX_NAME_SIZE:
            raise InvalidArgument(
                f"the path of the tensor {shown(name)} is too long; the limit is {MAX_NAME_SIZE} "
                "bytes"
            )
        self.tensors[name] = tensor
        return name
