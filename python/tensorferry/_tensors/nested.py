"""A nested value as named tensors and a structure, and back. `destination.py` fills an `out`.

The structure is JSON, in which each object has one field that says what it stands for. Job outputs
store it, so what docs/formats.md says of it cannot change.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

from .._errors import Error, InvalidArgument
from .modules import tensors_of
from .paths import (
    PLAIN_TYPES,
    IsTensor,
    Kind,
    Walk,
    entries_of,
    is_lone_tensor,
    is_name,
    plain_key,
    plain_value,
)

MAX_STRUCTURE_SIZE = 16 << 20  # As in base/limits.h.

_REFUSE = object()
_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def flatten(value: Any, also_tensor: IsTensor | None = None) -> tuple[Any, bytes]:
    """The value's tensors by name, uncopied, and its structure with its plain values.

    The structure is empty for a flat dict of tensors with str keys, where `bytes` counts as a
    tensor, and for a lone tensor, which is returned in place of the dict. A module stands for its
    state dict. `also_tensor` picks further things to take for tensors, such as shards.
    """
    value = tensors_of(value)
    if isinstance(value, Mapping):
        value = entries_of(value)
        if all(is_name(key) and is_lone_tensor(each, also_tensor) for key, each in value.items()):
            return value, b""
    elif is_lone_tensor(value, also_tensor):
        return value, b""
    encoder = _Encoder(also_tensor)
    structure = _JSON.encode(encoder.encode(value, "", 0)).encode(errors="surrogatepass")
    _check_size(len(structure))
    return encoder.tensors, structure


def rebuild(tensors: Mapping[str, Any], structure: bytes, missing: Any = _REFUSE) -> Any:
    """The value that `flatten` took apart, in plain containers. A malformed one is DATA_LOSS.

    The structure must name exactly these tensors, unless `missing` is given. That then stands for
    each one that is not among them.
    """
    if not structure:
        return dict(tensors)
    unused = dict(tensors)

    def decode(tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        if type(content) is not (list if tag in ("dict", "tuple", "complex") else str):
            raise ValueError(f"a {tag[:20]!r} holds a {type(content).__name__}")
        if tag != "tensor":
            return _DECODERS[tag](content)
        name = str(content)
        return unused.pop(name) if missing is _REFUSE else unused.pop(name, missing)

    try:
        value = json.loads(structure.decode(errors="surrogatepass"), object_hook=decode)
        if unused and missing is _REFUSE:
            raise ValueError(f"it has no place for the tensor {next(iter(unused))!r}")
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        cause = f"it names an unknown {error}" if isinstance(error, KeyError) else str(error)
        malformed = Error(f"the structure of the nested value is malformed: {cause[:200]}")
        malformed.code = "DATA_LOSS"
        raise malformed from None
    return value


def _check_size(size: int) -> None:
    if size > MAX_STRUCTURE_SIZE:
        raise InvalidArgument(
            "the structure with its plain values is too large; the limit is 16 MiB, so put large "
            "data in tensors, or bytes in a memoryview"
        )


def _dict_of(keys_and_values: list[Any]) -> dict[Any, Any]:
    entries = dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))
    if 2 * len(entries) != len(keys_and_values):
        raise ValueError("a dict has a key twice")
    return entries


_DECODERS: dict[str, Any] = {
    "dict": _dict_of,
    "tuple": tuple,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "int": lambda text: int(text, 16),
    "complex": lambda parts: complex(*map(float, parts)),
}


class _Encoder(Walk):
    """Makes what JSON can hold of a value."""

    def __init__(self, also_tensor: IsTensor | None) -> None:
        super().__init__(also_tensor)
        self._size = 0  # At most the structure's, so that one far too large is never written out.
        # Containers without tensors, by id and depth. A few that hold each other many times over
        # then reach a limit at once. Each is kept, so that its id stays its own.
        self._known: dict[tuple[int, int], tuple[Any, Any, int, int]] = {}

    def encode(self, value: Any, path: str, depth: int, top_key: Any = None) -> Any:
        kind = self.kind_of(value, path)
        if kind is Kind.TENSOR:
            return {"tensor": self._counted(self.add_tensor(value, path, top_key))}
        if kind is Kind.PLAIN:
            return self._plain(value if type(value) in PLAIN_TYPES else plain_value(value))
        if known := self._known.get((id(value), depth)):
            _, encoded, values, size = known
            self.count(values, path)
            self._size += size
            _check_size(self._size)
            return encoded
        tensors, values, size = len(self.tensors), self._values, self._size
        encoded = self._container(kind, value, path, depth)
        if len(self.tensors) == tensors:
            self._known[id(value), depth] = value, encoded, self._values - values, self._size - size
        return encoded

    def _container(self, kind: Kind, value: Any, path: str, depth: int) -> Any:
        if kind is Kind.SEQUENCE:
            self.enter(value, path, depth)
            items = [
                self._plain(each)
                if type(each) in PLAIN_TYPES
                else self.encode(each, f"{path}[{index}]", depth + 1)
                for index, each in enumerate(value)
            ]
            return items if isinstance(value, list) else {"tuple": items}
        entries = entries_of(tensors_of(value) if kind is Kind.MODULE else value)
        self.enter(entries, path, depth)
        items = []
        for given, each in entries.items():
            key = plain_key(given, path)
            items.append(self.encode(key, path, 1) if type(key) is tuple else self._plain(key))
            items.append(
                self._plain(each)
                if type(each) in PLAIN_TYPES
                else self.encode(each, self.below(path, key), depth + 1, None if depth else key)
            )
        return {"dict": items}

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._counted(value)
        if kind is int and value.bit_length() > 64:  # Python limits decimal digits.
            return {"int": self._counted(f"{value:x}")}
        if kind is bytes:
            _check_size(len(value))
            return {"bytes": self._counted(base64.b64encode(value).decode())}
        return {"complex": [value.real, value.imag]} if kind is complex else value

    def _counted(self, text: str) -> str:
        self._size += len(text)
        _check_size(self._size)
        return text
