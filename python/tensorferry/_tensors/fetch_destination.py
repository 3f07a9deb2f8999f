"""The `out` of a fetch: its tensors, and where the version's plain values go."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import InvalidArgument, NotFound
from .destination import Destination, _Filling, _Place
from .modules import destination_of, is_module
from .paths import Kind, entries_of, shown
from .published import (
    Conflict,
    Published,
    check_kinds,
    described,
    is_left_out,
    is_shards,
    is_tensor_or_shards,
    merge,
    not_a_container,
)

_UNPUBLISHED = object()


class FlatOut:
    """It has only tensors, so it needs nothing of the version's structure."""

    def __init__(self, out: Any) -> None:
        self.tensors, self._load = destination_of(out)
        self.module = out if self._load else None
        """Its first module, whose state dict may hold copies."""
        self.value = out

    def complete(self) -> None:
        """Call it once the tensors are filled."""
        if self._load:
            self._load()

    def contents(self) -> Any:
        """After `complete`: its outermost entries or items."""
        return self.tensors


class NestedOut(Destination):
    """It takes the parts that it has keys for. Call `plan`, fill `tensors`, and call `complete`."""

    def __init__(self, out: Any) -> None:
        super().__init__(out, is_shards)
        if self.is_lone:
            raise not_a_container(out)
        self.module = _first_module(self._root)
        self._wanted: Any = None

    def plan(self, structures: Sequence[bytes]) -> None:
        """Raises whatever keeps it from taking this version, and changes nothing."""
        choice = _Choice(self)
        self._wanted = choice.of(
            self._root, merge(structures, {}) if structures else _UNPUBLISHED, ""
        )
        if choice.missing:
            more = f" and {len(choice.missing) - 5} more" if len(choice.missing) > 5 else ""
            raise NotFound(f"not published: {', '.join(map(shown, choice.missing[:5]))}{more}")
        self.check(b"")

    def complete(self) -> None:
        self.fill(b"")

    def contents(self) -> Any:
        if self._root.kind is Kind.MODULE:
            return self._wanted
        return self.value if self._root.kind is Kind.SEQUENCE else entries_of(self.value)

    def _planned(self, structure: bytes) -> _Filling:
        return _Filling(self._root, self._wanted)


Out = FlatOut | NestedOut


def out_of(out: Any, skip_non_tensors: bool) -> Out:
    if not (skip_non_tensors or isinstance(out, Mapping) or is_module(out)):
        return NestedOut(out)
    flat = FlatOut(out)
    if skip_non_tensors:
        return flat
    flat.tensors = entries_of(flat.tensors)
    is_flat = all(
        isinstance(key, str) and not isinstance(each, bytes) and is_tensor_or_shards(each)
        for key, each in flat.tensors.items()
    )
    if is_flat:
        return flat
    check_kinds(flat.tensors)
    return NestedOut(out)


def _first_module(place: _Place) -> Any:
    if place.kind is Kind.MODULE:
        return place.value
    modules = map(_first_module, place.parts.values())
    return next((each for each in modules if each is not None), None)


class _Choice:
    """Finds what `out` is to hold: its own tensors, and the version's plain values."""

    def __init__(self, out: Destination) -> None:
        self.missing: list[str] = []
        self._below = out.below

    def of(self, place: _Place, value: Any, path: str) -> Any:
        if isinstance(value, Conflict):
            raise value.error(path)
        if place.kind is Kind.TENSOR:  # The library finds it by name, or says that it cannot.
            return place.value
        if not place.parts:
            return self._of_leaf(place, value, path)
        is_sequence = place.kind is Kind.SEQUENCE
        if value is not _UNPUBLISHED and type(value) not in (
            (list, tuple) if is_sequence else (dict,)
        ):
            if not _has_tensor(place):
                return self._plain(value, path)
            raise InvalidArgument(
                f"{shown(path)} is {described(value)}, but wanted as a {type(place.value).__name__}"
            )
        if is_sequence:
            items = [_UNPUBLISHED] * len(place.parts) if value is _UNPUBLISHED else value
            return [
                self.of(place.parts[i], each, f"{path}[{i}]")
                if i in place.parts
                else self._plain(each, f"{path}[{i}]")
                for i, each in enumerate(items)
            ]
        entries = {} if value is _UNPUBLISHED else value
        return {
            key: self.of(part, entries.get(key, _UNPUBLISHED), self._below(path, key))
            for key, part in place.parts.items()
        }

    def _of_leaf(self, place: _Place, value: Any, path: str) -> Any:
        """A plain value or an empty container takes whatever has no tensors."""
        if place.kind in (Kind.MODULE, Kind.DATACLASS):
            return {}
        if value is _UNPUBLISHED:
            if place.kind is Kind.MAPPING:
                return {}
            if not is_left_out(place.value):
                self.missing.append(path)
            return place.value
        if place.value is None and _has_published(value):
            return None
        if is_left_out(place.value) and isinstance(value, Published):
            return place.value
        return self._plain(value, path)

    def _plain(self, value: Any, path: str) -> Any:
        if isinstance(value, Conflict):
            raise value.error(path)
        if isinstance(value, Published):
            raise InvalidArgument(
                f"{shown(path)} is a tensor, for which `out` has none; give one or None there, or "
                "fetch without `out`"
            )
        if type(value) is dict:
            for key, each in value.items():
                self._plain(each, self._below(path, key))
        elif type(value) in (list, tuple):
            for index, each in enumerate(value):
                self._plain(each, f"{path}[{index}]")
        return value


def _has_tensor(place: _Place) -> bool:
    return place.kind in (Kind.TENSOR, Kind.MODULE) or any(map(_has_tensor, place.parts.values()))


def _has_published(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return any(map(_has_published, value.values() if type(value) is dict else value))
    return isinstance(value, Published)
