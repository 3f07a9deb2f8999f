"""What a publisher gives, as tensors and a structure, and the value that a reader makes of all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidArgument
from .modules import tensors_of
from .nested import flatten, rebuild
from .paths import Walk, entries_of, is_lone_tensor, shown
from .shards import Shard


@dataclass(frozen=True)
class Published:
    """Stands for a tensor in a merged value."""

    name: str | None


@dataclass(frozen=True)
class Conflict:
    """Stands for a part on which publishers disagree. It is an error only to those who want it."""

    first: Any
    second: Any

    def error(self, path: str) -> InvalidArgument:
        return InvalidArgument(
            f"its publishers disagree on {shown(path)}: one has {described(self.first)}, and "
            f"another {described(self.second)}; put what differs under a key of each one's own"
        )


def described(value: Any) -> str:
    if isinstance(value, Published):
        return "a tensor"
    if type(value) in (dict, list, tuple):
        return f"a {type(value).__name__} of {len(value)}"
    if type(value) is int and value.bit_length() > 64:
        return "a large int"
    return repr(value[:60] if isinstance(value, str | bytes) else value)


def is_shards(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(each, Shard) for each in value)
    return isinstance(value, Shard)


def is_tensor_or_shards(value: Any) -> bool:
    return is_lone_tensor(value, is_shards)


def is_left_out(value: Any) -> bool:
    """What a worker gives for a tensor of which it has no part: None, or no shards."""
    return value is None or (isinstance(value, list | tuple) and not value)


def take_apart(value: Any, skip_non_tensors: bool) -> tuple[Any, bytes]:
    """The tensors by name, and the structure, which is empty for a flat dict."""
    value = tensors_of(value)
    if skip_non_tensors:
        return value, b""
    if isinstance(value, Mapping):
        value = entries_of(value)
        if all(
            isinstance(key, str) and (is_tensor_or_shards(each) or is_left_out(each))
            for key, each in value.items()
        ):
            return value, b""
        check_kinds(value)
    elif (
        is_tensor_or_shards(value)
        or value is None
        or isinstance(value, str | int | float | complex)
    ):
        raise not_a_container(value)
    return flatten(value, is_shards)


def check_kinds(entries: dict[Any, Any]) -> None:
    """Refuses an object in the outermost dict, the only place from which it could be skipped."""
    walk = Walk(is_shards)
    for key, each in entries.items():
        try:
            walk.kind_of(each, Walk.below("", key))
        except TypeError as error:
            raise TypeError(f"{error}; skip_non_tensors=True leaves it out") from None


def not_a_container(value: Any) -> TypeError:
    return TypeError(
        f"the tensors must be a dict or a torch.nn.Module, or a list, tuple or dataclass, "
        f"not {type(value)}"
    )


def merge(structures: Sequence[bytes], names: Mapping[str, Published]) -> Any:
    """All the publishers' values as one, with a `Published` for each tensor."""
    values = [rebuild(names, structure, Published(None)) for structure in structures]
    merged = values[0] if values else {}
    for value in values[1:]:
        merged = _merged(merged, value)
    if isinstance(merged, Conflict):
        raise merged.error("")
    if type(merged) not in (dict, list, tuple):
        raise InvalidArgument(f"its structure is {described(merged)}, and no container")
    return merged


def assemble(tensors: Mapping[str, Any], structures: Sequence[bytes]) -> Any:
    """The whole value of a version."""
    if not structures:
        return dict(tensors)
    names = {name: Published(name) for name in tensors}
    unused = dict(names)
    whole = _with_tensors(merge(structures, names), "", tensors, unused)
    for name, tensor in unused.items():  # From publishers of flat dicts.
        if type(whole) is not dict:
            raise Conflict(whole, {name: tensor}).error("")
        if not is_left_out(whole.get(name)):
            raise Conflict(whole[name], tensor).error(name)
        whole[name] = tensors[name]
    return whole


def _with_tensors(
    value: Any, path: str, tensors: Mapping[str, Any], unused: dict[str, Published]
) -> Any:
    """As a closure it would be in a cycle, which keeps the tensors until a garbage collection."""
    if isinstance(value, Published):
        if value.name is None:  # A DTensor of which no publisher has a part.
            return None
        unused.pop(value.name, None)
        return tensors[value.name]
    if isinstance(value, Conflict):
        raise value.error(path)
    if type(value) is dict:
        return {
            key: _with_tensors(each, Walk.below(path, key), tensors, unused)
            for key, each in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(
            _with_tensors(each, f"{path}[{i}]", tensors, unused) for i, each in enumerate(value)
        )
    return value


def _merged(first: Any, second: Any) -> Any:
    if isinstance(first, Conflict) or second is None:
        return first
    if first is None or (isinstance(second, Published) and is_left_out(first)):
        return second
    if isinstance(first, Published) and is_left_out(second):
        return first
    if type(first) is not type(second):
        return Conflict(first, second)
    if type(first) is dict:
        for key, each in second.items():
            first[key] = _merged(first.get(key), each)
        return first
    if type(first) in (list, tuple):
        if len(first) != len(second):
            return Conflict(first, second)
        return type(first)(map(_merged, first, second))
    # A NaN does not equal itself.
    same = repr(first) == repr(second) if type(first) in (float, complex) else first == second
    return first if same else Conflict(first, second)
