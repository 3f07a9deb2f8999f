"""A nested `out`: the tensors to fill, and then where the plain values go."""

import copy
import functools
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from .. import _core
from .._errors import InvalidArgument
from .modules import destination_of
from .nested import rebuild
from .paths import PLAIN_TYPES, IsTensor, Kind, Walk, entries_of, plain_key, shown


class MisfitError(InvalidArgument):
    """`out` has no place for a part of the value."""


@dataclass(slots=True)
class _Place:
    """A part of `out`, as it was when its tensors were taken."""

    kind: Kind
    value: Any
    path: str = ""
    parts: dict[Any, "_Place"] = field(default_factory=dict)  # By key or index.
    load: Callable[[], None] | None = None  # For a module.


_NOWHERE = _Place(Kind.PLAIN, object())


class Destination(Walk):
    """Have `tensors` filled, which has the names that `flatten` gives, and then call `fill`.

    For a lone tensor, `tensors` has it under the name "", and `is_lone` is true.
    """

    def __init__(self, out: Any, also_tensor: IsTensor | None = None) -> None:
        super().__init__(also_tensor)
        self.value = out
        """After `fill`: `out`, or its replacement if it cannot change."""
        self._root = self._place_of(out, "", 0)
        self.is_lone = self._root.kind in (Kind.TENSOR, Kind.PLAIN)
        if self.is_lone:
            self.tensors = {"": out}

    def fill(self, structure: bytes) -> Any:
        """Makes `out` equal to the value, in the containers that it has. Returns `self.value`.

        Dicts, lists and dataclasses change in place. Tuples and frozen dataclasses are rebuilt.
        """
        filling = self._planned(structure)
        try:
            for change in filling.changes:
                change()
        except Exception as error:
            raise MisfitError(f"the destination refused a value: {error!r}") from error
        for load in filling.loads:
            load()
        self.value = filling.result
        return self.value

    def check(self, structure: bytes) -> None:
        """Raises the `MisfitError` that `fill` would, and changes nothing."""
        self._planned(structure)

    def _planned(self, structure: bytes) -> "_Filling":
        return _Filling(self._root, rebuild(self.tensors, structure))

    def _place_of(self, value: Any, path: str, depth: int, top_key: Any = None) -> _Place:
        if type(value) in PLAIN_TYPES:
            return _Place(Kind.PLAIN, value)
        place = _Place(self.kind_of(value, path), value, path)
        if place.kind is Kind.TENSOR:
            self.add_tensor(value, path, top_key)
        elif place.kind is Kind.SEQUENCE:
            self.enter(value, path, depth)
            for index, each in enumerate(value):
                place.parts[index] = self._place_of(each, f"{path}[{index}]", depth + 1)
        elif place.kind is not Kind.PLAIN:
            if place.kind is Kind.MODULE:
                value, place.load = destination_of(value)
            entries = entries_of(value)
            self.enter(entries, path, depth)
            for given, each in entries.items():
                key = plain_key(given, path)
                below = self.below(path, key)
                place.parts[key] = self._place_of(each, below, depth + 1, None if depth else key)
        return place


class _Filling:
    """Finds what must change in `out`, so that a misfit shows before anything has."""

    def __init__(self, root: _Place, value: Any) -> None:
        self.changes: list[Callable[[], object]] = []
        self.loads: list[Callable[[], None]] = []
        self._used: set[int] = set()
        if not _holds(root, value):
            raise _misfit(root, f"a {type(value).__name__}")
        self.result = self._merged(root, value)

    def _merged(self, place: _Place, value: Any) -> Any:
        """What stands at `place` afterwards."""
        if place.kind is Kind.TENSOR and value is place.value:
            return place.value
        if not _holds(place, value):
            self._check_unused(place)
            return value
        if place.kind is Kind.SEQUENCE:
            return self._sequence(place, value)
        parts = place.parts
        for key in parts.keys() - value.keys():
            self._check_unused(parts[key])
        entries = {key: self._merged(parts.get(key, _NOWHERE), value[key]) for key in value}
        changed = {
            key: each for key, each in entries.items() if each is not parts.get(key, _NOWHERE).value
        }
        if place.kind is Kind.MAPPING:
            return self._mapping(place, entries, changed)
        if place.kind is Kind.MODULE:
            return self._module(place, entries)
        return self._dataclass(place, entries, changed)

    def _check_unused(self, place: _Place) -> None:
        """Two shapes can give a tensor the same name, as `[tensor]` and `{0: tensor}` do."""
        if place.kind in (Kind.TENSOR, Kind.MODULE):
            raise _misfit(place, "something else")
        for part in place.parts.values():
            self._check_unused(part)

    def _own(self, container: Any) -> Any:
        """One container may stand in several places, which get different values."""
        if id(container) in self._used:
            return copy.copy(container)
        self._used.add(id(container))
        return container

    def _sequence(self, place: _Place, value: Any) -> Any:
        out, parts = place.value, place.parts
        is_named = hasattr(out, "_make")
        if is_named and len(value) != len(out):
            raise _misfit(place, f"{len(value)} items")
        for index in range(len(value), len(parts)):
            self._check_unused(parts[index])
        items = [self._merged(parts.get(index, _NOWHERE), each) for index, each in enumerate(value)]
        if isinstance(out, list):
            out = self._own(out)
            self.changes.append(functools.partial(out.__setitem__, slice(None), items))
            return out
        if len(items) == len(out) and all(a is b for a, b in zip(items, out, strict=True)):
            return out
        return out._make(items) if is_named else tuple(items)

    def _mapping(self, place: _Place, entries: dict[Any, Any], changed: dict[Any, Any]) -> Any:
        if not isinstance(place.value, MutableMapping):
            return entries if changed or len(entries) != len(place.parts) else place.value
        out = self._own(place.value)

        def change() -> None:
            keys = list(out.keys())  # Its plain entries may have changed since `place` was made.
            if type(out) is dict and changed and list(entries) != keys:
                out.clear()  # For the value's order.
                out.update(entries)
                return
            present = set(keys)
            for key in present - entries.keys():
                del out[key]
            for key, each in entries.items():
                # A mapping may hand out copies, as a lazily stacked TensorDict does.
                if (
                    key in changed
                    or key not in present
                    or (place.parts[key].kind in (Kind.TENSOR, Kind.PLAIN) and out[key] is not each)
                ):
                    out[key] = each

        self.changes.append(change)
        return out

    def _dataclass(self, place: _Place, entries: dict[Any, Any], changed: dict[Any, Any]) -> Any:
        _check_keys(place, entries, set(place.parts))
        out = place.value
        if not out.__dataclass_params__.frozen:
            out, assign = self._own(out), setattr
            # As they are now, which may not be as they were when `place` was made.
            changed = {key: new for key, new in entries.items() if getattr(out, key) is not new}
        elif changed:  # `dataclasses.replace` would run `__post_init__` on what it has made.
            out, assign = copy.copy(out), object.__setattr__
        self.changes += [functools.partial(assign, out, *each) for each in changed.items()]
        return out

    def _module(self, place: _Place, entries: dict[Any, Any]) -> Any:
        module, parts = place.value, place.parts
        if place.load and all(parts.get(key, _NOWHERE).kind is Kind.TENSOR for key in entries):
            _check_keys(place, entries, set(parts))
            self.loads.append(place.load)
        else:  # It has extra state, which may be None so far.
            state = module.state_dict()
            _check_keys(place, entries, set(state))
            state.update(entries)
            self.loads.append(lambda: module.load_state_dict(state))
        return module


def _holds(place: _Place, value: Any) -> bool:
    if place.kind is Kind.SEQUENCE:
        return type(value) in (list, tuple)
    return type(value) is dict and place.kind in (Kind.MAPPING, Kind.DATACLASS, Kind.MODULE)


def _check_keys(place: _Place, entries: dict[Any, Any], allowed: set[Any]) -> None:
    if extra := [key for key in entries if key not in allowed]:
        raise _misfit(place, f"the extra key {extra[0]!r}")
    if missing := [key for key in place.parts if key not in entries]:
        raise _misfit(place, f"no {missing[0]!r}")


def _misfit(place: _Place, sent: str) -> MisfitError:
    where = f" at {shown(place.path)}" if place.path else ""
    return MisfitError(
        f"the value has {sent}{where}, where the destination has a {type(place.value).__name__}"
    )


def _fill(out: Any, structure: bytes) -> None:
    """A flat dict needs no `Destination` until a message turns out to have more than tensors."""
    (out if isinstance(out, Destination) else Destination(out)).fill(structure)


_core.set_fill_hooks(_fill, MisfitError)
