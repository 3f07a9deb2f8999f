"""The part of a session that runs its graph."""

from collections.abc import Mapping
from typing import Any

from .. import _core
from .._common.arguments import Timeout, clamped, seconds
from .._errors import InvalidArgument
from .._graphs.graph import Graph, Names, names, native_graph
from .._tensors.results import to_graph_value
from .._tensors.views import Viewer, as_tensor
from .background import nonblocking
from .future import Future, future_of
from .sharing import Sharing

Feeds = Mapping[str, Any]


def _listed(fetches: Names) -> str | list[str]:
    return fetches if isinstance(fetches, str) else names(fetches, "fetches")


class _Arguments:
    """Puts a step's tensors as the library takes them, and its results as callers do."""

    def __init__(
        self,
        session: Sharing,
        feeds: Feeds | None,
        fetches: str | list[str],
        out: Any,
        device: Any,
        timeout: Timeout,
        viewer: Viewer,
    ) -> None:
        if not isinstance(feeds, Mapping | None):
            raise TypeError(f"feeds must be a dict from names to tensors, not {type(feeds)}")
        lone_fetch = isinstance(fetches, str)
        if out is not None and not lone_fetch:
            if not isinstance(out, list | tuple):
                raise TypeError("for a list of fetches, out must be a list of tensors")
            if len(out) != len(fetches):
                raise InvalidArgument(f"there are {len(fetches)} fetches, but {len(out)} in out")
        self._lone_fetch = lone_fetch
        self._out = out
        self.feeds = viewer.view_dict(
            {name: as_tensor(value, None) for name, value in (feeds or {}).items()}
        )
        viewer.begin_destinations()
        named = (
            []
            if out is None
            else [(fetches, out)]
            if lone_fetch
            else zip(fetches, out, strict=True)
        )
        targets = [viewer.view_named(str(name), each) for name, each in named]
        where = "" if device is None else session._name_of(device)
        self.options = targets, where, seconds(timeout), viewer.stream

    def result(self, fetched: list[_core.Tensor]) -> Any:
        if self._out is not None:
            return self._out
        values = [to_graph_value(tensor) for tensor in fetched]
        return values[0] if self._lone_fetch else values


class Callable:
    """A step whose parts are registered with their workers, from `Session.make_callable`.

    Its steps make no RPC. Any thread may use it.
    """

    def __init__(
        self,
        native: _core.Callable,
        session: Sharing,
        feeds: list[str],
        bound: list[Any],
        fetches: str | list[str],
        out: Any,
    ) -> None:
        self._native = native
        self._session = session
        self._feeds = feeds
        self._bound = bound
        self._fetches = fetches
        self._out = out

    def __enter__(self) -> "Callable":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def run(
        self,
        *feeds: Any,
        out: Any = None,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Any:
        """As `Session.run`. Without `feeds` or `out`, it uses those that it is bound to."""
        with Viewer(stream, writes=False, blocks=True) as viewer:
            transfer, arguments = self._start(feeds, out, device, timeout, viewer)
            return arguments.result(transfer.finish())

    __call__ = run

    def irun(
        self,
        *feeds: Any,
        out: Any = None,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `run`, without waiting. The tensors are in use until the future is done."""
        with Viewer(stream, writes=False) as viewer:
            transfer, arguments = self._start(feeds, out, device, timeout, viewer)
            return future_of(transfer, self._session, arguments.result, viewer)

    def release(self) -> None:
        """Lets the workers forget it once the steps that were started have ended."""
        self._native.release()

    def to_dot(self) -> str:
        """The graph as it was pruned, placed and cut, for Graphviz."""
        return self._native.to_dot()

    def _start(
        self, feeds: tuple[Any, ...], out: Any, device: Any, timeout: Timeout, viewer: Viewer
    ) -> tuple[_core.Transfer, _Arguments]:
        values = feeds or self._bound
        if len(values) != len(self._feeds):
            raise InvalidArgument(f"it takes the feeds {self._feeds}, but was given {len(values)}")
        named = dict(zip(self._feeds, values, strict=True))
        out = self._out if out is None else out
        arguments = _Arguments(self._session, named, self._fetches, out, device, timeout, viewer)
        return self._native.run(list(arguments.feeds.values()), arguments.options), arguments


class PartialRun:
    """One step that is fed and fetched a part at a time, from `Session.partial_run`.

    Leaving its `with` before every feed and fetch has been named aborts the step, targets included.
    """

    def __init__(self, native: _core.PartialRun, session: Sharing) -> None:
        self._native = native
        self._session = session

    def __enter__(self) -> "PartialRun":
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def run(
        self,
        fetches: Names = (),
        feeds: Feeds | None = None,
        *,
        out: Any = None,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Any:
        """As `Session.run`. Name each feed and fetch once, and no fetch before a feed it needs.

        The call that names the last of them also waits for the targets.
        """
        fetches = _listed(fetches)
        with Viewer(stream, writes=False, blocks=True) as viewer:
            arguments = _Arguments(self._session, feeds, fetches, out, device, timeout, viewer)
            return arguments.result(
                self._native.run(arguments.feeds, names(fetches, "fetches"), arguments.options)
            )

    irun = nonblocking(run)

    def cancel(self) -> None:
        """Aborts the step, unless it is over."""
        self._native.cancel()


class Steps(Sharing):
    """`Session`'s methods for its graph."""

    def extend(self, graph: Graph, *, timeout: Timeout = None) -> int:
        """Adds to the session's graph, all or nothing, and returns the session's new version.

        The nodes are placed on the members that it has now.
        """
        return _core.extend(self._native, native_graph(graph), seconds(timeout))

    def run(
        self,
        fetches: Names = (),
        feeds: Feeds | None = None,
        *,
        targets: Names = (),
        out: Any = None,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Any:
        """Runs the nodes that `fetches` and `targets` need, and returns the fetches.

        That is a tensor for one name, and a list for a list. They go into `out`, or are allocated
        on `device` or in host memory. A step that fails is aborted on every worker.
        """
        fetches = _listed(fetches)
        with Viewer(stream, writes=False, blocks=True) as viewer:
            arguments = _Arguments(self, feeds, fetches, out, device, timeout, viewer)
            return arguments.result(
                _core.run(
                    self._native,
                    arguments.feeds,
                    names(fetches, "fetches"),
                    names(targets, "targets"),
                    arguments.options,
                )
            )

    def make_callable(
        self,
        fetches: Names = (),
        feeds: Names | Feeds = (),
        *,
        targets: Names = (),
        out: Any = None,
        max_in_flight: int = 16,
        timeout: Timeout = None,
    ) -> Callable:
        """Prepares a step that will run many times.

        A dict as `feeds` binds it to those tensors, whose contents each step sends; `out` likewise.
        Beyond `max_in_flight`, steps wait here, which bounds the workers' memory.
        """
        fetches, fed = _listed(fetches), names(feeds, "feeds")
        native = _core.make_callable(
            self._native,
            fed,
            names(fetches, "fetches"),
            names(targets, "targets"),
            clamped(max_in_flight, "max_in_flight"),
            seconds(timeout),
        )
        bound = list(feeds.values()) if isinstance(feeds, Mapping) else []
        return Callable(native, self, fed, bound, fetches, out)

    def partial_run(
        self,
        fetches: Names = (),
        feeds: Names = (),
        *,
        targets: Names = (),
        timeout: Timeout = None,
    ) -> PartialRun:
        """Begins a step whose feeds and fetches come in several calls."""
        native = _core.begin_partial_run(
            self._native,
            names(feeds, "feeds"),
            names(fetches, "fetches"),
            names(targets, "targets"),
            seconds(timeout),
        )
        return PartialRun(native, self)

    iextend = nonblocking(extend)
    irun = nonblocking(run)
    imake_callable = nonblocking(make_callable, undo=Callable.release)
    ipartial_run = nonblocking(partial_run, undo=PartialRun.cancel)
