"""The `out` of a fetch: its tensors, and where the version's plain values go."""

import sys
import threading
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
_EXTRA_STATE = "_extra_state"  # How its key ends in a state dict.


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
        self._completing = threading.RLock()
        self._is_complete = False
        self._wanted: Any = None
        self._choices: list[tuple[_Place, dict[Any, Any]]] = []

    def plan(self, structures: Sequence[bytes]) -> None:
        """Raises whatever keeps it from taking this version, and changes nothing."""
        published = merge(structures, {}) if structures else _UNPUBLISHED
        choice = _Choice(self, published)
        self._wanted, self._choices = choice.of(self._root, published, ""), choice.by_keys
        if choice.missing:
            more = f" and {len(choice.missing) - 5} more" if len(choice.missing) > 5 else ""
            raise NotFound(f"not published: {', '.join(map(shown, choice.missing[:5]))}{more}")
        self.check(b"")

    def complete(self) -> None:
        """Once it has succeeded, it does nothing more."""
        with self._completing:
            if self._is_complete:
                return
            for place, wanted in self._choices:  # Keys added meanwhile are the caller's own.
                wanted.update({key: each for key, each in place.value.items() if key not in wanted})
            self.fill(b"")
            self._is_complete = True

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
    if is_flat and not (flat.module is not None and _lacks_extra_state(out, flat.tensors)):
        return flat
    check_kinds(flat.tensors)
    return NestedOut(out)


def _lacks_extra_state(module: Any, state: Mapping[str, Any]) -> bool:
    """Whether a layer's is None so far, which leaves it out of `state`."""
    inherited = sys.modules["torch"].nn.Module.get_extra_state
    layers = sum(type(each).get_extra_state is not inherited for each in module.modules())
    return layers > sum(name.endswith(_EXTRA_STATE) for name in state)


def _first_module(place: _Place) -> Any:
    if place.kind is Kind.MODULE:
        return place.value
    modules = map(_first_module, place.parts.values())
    return next((each for each in modules if each is not None), None)


class _Choice:
    """Finds what `out` is to hold: its own tensors, and the version's plain values."""

    def __init__(self, out: Destination, published: Any) -> None:
        self.missing: list[str] = []
        self.by_keys: list[tuple[_Place, dict[Any, Any]]] = []
        """The dicts that take only what they have keys for, each with what it is to hold."""
        self._below = out.below
        # A tensor below makes way for these names, which `out` cannot know unless it has them too.
        self._taken_names = set(published if type(published) is dict else ())
        self._taken_names -= out._root.parts.keys()

    def of(self, place: _Place, value: Any, path: str) -> Any:
        if isinstance(value, Conflict):
            raise value.error(path)
        if place.kind is Kind.TENSOR:  # The library finds it by name, or says that it cannot.
            if isinstance(value, Published) and path in self._taken_names:
                raise InvalidArgument(
                    f"{shown(path)} is both a path and a key of the outermost dict; give `out` "
                    "that key too, with None if it is not wanted"
                )
            return place.value
        if not place.parts and place.kind is not Kind.MODULE:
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
        if path and place.kind is Kind.MAPPING and _is_plain(value) and not _has_tensor(place):
            # Else the keys that one version left in it would limit what it gets of the next.
            return {
                key: self.of(place.parts[key], each, self._below(path, key))
                if key in place.parts
                else each
                for key, each in entries.items()
            }
        wanted = {
            key: self.of(part, entries.get(key, _UNPUBLISHED), self._below(path, key))
            for key, part in place.parts.items()
        }
        if place.kind is Kind.MODULE:
            wanted |= _first_extra_state(place, entries)
        elif isinstance(place.value, dict):
            self.by_keys.append((place, wanted))
        return wanted

    def _of_leaf(self, place: _Place, value: Any, path: str) -> Any:
        """A plain value or an empty container takes whatever has no tensors."""
        if place.kind is Kind.DATACLASS:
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


def _first_extra_state(module: _Place, published: dict[Any, Any]) -> dict[str, Any]:
    """For the layers whose own is None so far."""
    offered = {
        key: each
        for key, each in published.items()
        if type(key) is str and key.endswith(_EXTRA_STATE) and key not in module.parts
        if each is not None and _is_plain(each)
    }
    known = module.value.state_dict() if offered else {}
    return {key: each for key, each in offered.items() if key in known}


def _is_plain(value: Any) -> bool:
    """Whether it is published, has no tensors, and all its publishers agree on it."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return value is not _UNPUBLISHED and not isinstance(value, Published | Conflict)


def _has_tensor(place: _Place) -> bool:
    return place.kind in (Kind.TENSOR, Kind.MODULE) or any(map(_has_tensor, place.parts.values()))


def _has_published(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return any(map(_has_published, value.values() if type(value) is dict else value))
    return isinstance(value, Published)
