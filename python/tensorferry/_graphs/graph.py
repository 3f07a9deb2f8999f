"""Building graphs."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .. import _core
from .._common.arguments import Attr, argument, strings, text, whole
from .._errors import InvalidArgument
from .._tensors.views import Viewer, as_tensor, dtype_name
from .ops import Op

Names = str | Iterable[str]


def names(one_or_more: Names, what: str) -> list[str]:
    return [text(name, f"each of {what}") for name in strings(one_or_more)]


def _attr(name: str, value: Any) -> Attr:
    return dtype_name(value) if name == "dtype" else argument(value, f"the attr {name!r}")


def _shape(shape: int | Iterable[int | None]) -> list[int]:
    extents = shape if isinstance(shape, Iterable) else [shape]
    return [-1 if extent is None else whole(extent, "each extent") for extent in extents]


class Graph:
    """Nodes for a session's graph. They may name nodes that the session has already.

    Each method that adds a node returns its name. As a tensor's name, that is the node's first
    output; "NAME:1" is its second. Each takes a `name`; a `device`, which is all or part of a
    device's name, such as "ps/0", "/job:stage" or "gpu"; and the nodes to run `after`.
    """

    def __init__(self) -> None:
        self._native = _core.Graph()
        self._device = ""

    @classmethod
    def from_text(cls, source: str | bytes) -> "Graph":
        """Reads protobuf's text form."""
        graph = cls()
        graph._native = _core.Graph.from_text(
            source.encode() if isinstance(source, str) else bytes(memoryview(source))
        )
        return graph

    @classmethod
    def from_bytes(cls, source: bytes) -> "Graph":
        """Reads protobuf's binary form."""
        graph = cls()
        graph._native = _core.Graph.from_bytes(bytes(memoryview(source)))
        return graph

    def to_text(self) -> str:
        return self._native.to_text()

    def to_bytes(self) -> bytes:
        return self._native.to_bytes()

    def to_dot(self) -> str:
        """For Graphviz."""
        return self._native.to_dot()

    @contextlib.contextmanager
    def device(self, device: str) -> Iterator[None]:
        """Fills in what nodes added within leave open of their device, but for assignments."""
        outer, self._device = self._device, self._nested(device)
        try:
            yield
        finally:
            self._device = outer

    def node(
        self,
        op: str | Op,
        *inputs: str,
        attrs: Mapping[str, Any] | None = None,
        name: str | None = None,
        device: str | None = None,
        after: Names = (),
    ) -> str:
        """Any op, built in or a worker's. Only its name goes into the graph."""
        kind = op.name if isinstance(op, Op) else getattr(op, "__name__", op)
        if kind in ("assign", "assign_add"):
            device = device or ""
        return self._native.node(
            text(kind, "op"),
            names(inputs, "the inputs"),
            {
                text(key, "an attr's name"): _attr(key, value)
                for key, value in (attrs or {}).items()
            },
            *self._options(name, device, after),
        )

    def placeholder(
        self,
        dtype: Any,
        shape: int | Iterable[int | None] | None = None,
        *,
        name: str | None = None,
        device: str | None = None,
    ) -> str:
        """Must be fed. In `shape`, None or -1 is any extent."""
        attrs = {"dtype": dtype} | ({} if shape is None else {"shape": _shape(shape)})
        return self.node("placeholder", attrs=attrs, name=name, device=device)

    def constant(
        self,
        value: Any,
        dtype: Any = None,
        *,
        name: str | None = None,
        device: str | None = None,
        after: Names = (),
    ) -> str:
        """Copies a tensor in host memory. Numbers and lists become NumPy arrays of `dtype`."""
        tensor = as_tensor(value, None if dtype is None else dtype_name(dtype))
        if dtype is not None and dtype_name(getattr(tensor, "dtype", dtype)) != dtype_name(dtype):
            raise InvalidArgument(f"the value is {tensor.dtype}, not {dtype}; convert it first")
        with Viewer(None, writes=False, blocks=True) as viewer:
            return self._native.constant(viewer.view(tensor), *self._options(name, device, after))

    def variable(
        self,
        name: str,
        dtype: Any,
        shape: int | Iterable[int],
        *,
        container: str = "",
        device: str | None = None,
        after: Names = (),
    ) -> str:
        """Its output is its value when the step began. It needs an `assign` before any use."""
        attrs = {"dtype": dtype, "shape": _shape(shape)}
        if container:
            attrs["container"] = container
        return self.node("variable", attrs=attrs, name=name, device=device, after=after)

    def assign(
        self, variable: str, value: str, *, name: str | None = None, after: Names = ()
    ) -> str:
        """Runs where the variable is, and gives its new value."""
        return self.node("assign", variable, value, name=name, after=after)

    def assign_add(
        self, variable: str, value: str, *, name: str | None = None, after: Names = ()
    ) -> str:
        """As `assign`, but adds, atomically."""
        return self.node("assign_add", variable, value, name=name, after=after)

    def identity(
        self, value: str, *, name: str | None = None, device: str | None = None, after: Names = ()
    ) -> str:
        return self.node("identity", value, name=name, device=device, after=after)

    def slice(
        self,
        value: str,
        start: int | None = None,
        stop: int | None = None,
        *,
        dim: int = 0,
        name: str | None = None,
        device: str | None = None,
        after: Names = (),
    ) -> str:
        """As `value[start:stop]`, along `dim`."""
        given = {"dim": dim, "start": start, "stop": stop}
        attrs = {key: whole(number, key) for key, number in given.items() if number is not None}
        return self.node("slice", value, attrs=attrs, name=name, device=device, after=after)

    def concat(
        self,
        values: Sequence[str],
        dim: int = 0,
        *,
        name: str | None = None,
        device: str | None = None,
        after: Names = (),
    ) -> str:
        attrs = {"dim": whole(dim, "dim")}
        inputs = names(values, "values")
        return self.node("concat", *inputs, attrs=attrs, name=name, device=device, after=after)

    def add(
        self,
        a: str,
        b: str,
        *,
        name: str | None = None,
        device: str | None = None,
        after: Names = (),
    ) -> str:
        """The shapes are equal, or one is a scalar's."""
        return self.node("add", a, b, name=name, device=device, after=after)

    def cast(
        self,
        value: str,
        dtype: Any,
        *,
        name: str | None = None,
        device: str | None = None,
        after: Names = (),
    ) -> str:
        attrs = {"dtype": dtype}
        return self.node("cast", value, attrs=attrs, name=name, device=device, after=after)

    def _nested(self, device: str) -> str:
        inner = str(device)
        return _core.nest_devices(self._device, inner) if self._device and inner else inner

    def _options(
        self, name: str | None, device: str | None, after: Names
    ) -> tuple[str, str, list[str]]:
        where = self._device if device is None else self._nested(device)
        return "" if name is None else text(name, "name"), where, names(after, "after")


def native_graph(graph: Graph) -> _core.Graph:
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a tensorferry.Graph, not {graph!r}")
    return graph._native
