"""The part of a session that fetches versions."""

import contextlib
import functools
from collections.abc import Generator
from typing import Any, Literal, overload
from weakref import WeakKeyDictionary

from .. import _core
from .._common.arguments import Timeout, decode_meta, int64, seconds, text
from .._errors import InvalidArgument
from .._tensors.fetch_destination import NestedOut, Out, out_of
from .._tensors.published import assemble
from .._tensors.results import to_python
from .._tensors.shards import local_tensors, view_shards
from .._tensors.views import Viewer, one_for_each_stream
from .background import in_background, nonblocking
from .completion import running_loop
from .future import Future, future_of
from .publication import Fetched, Publication, fetched_like
from .publishing import Publishing
from .structure_check import start_checked
from .tensor_stream import TensorStream, VersionInfo, version_info
from .update import Update

_DRAIN = 5.0  # Seconds that readers get, as the library gives them when a fetch overwrites.


def _version(value: int | None) -> int | None:
    return None if value is None else int64(value, "version")


def _size(value: Any, what: str) -> int:
    size = int64(value, what)
    if size < 0:
        raise InvalidArgument(f"{what} must not be negative")
    return size


def _fetched_of(name: str, out: Out | None, outcome: Any) -> Fetched:
    version, run, meta, received, allocated, structures, _ = outcome
    if out is None:
        tensors = {key: to_python(tensor) for key, tensor in allocated.items()}
        try:
            fetched = fetched_like(assemble(tensors, structures))
        except InvalidArgument as error:
            raise InvalidArgument(f"fetch {name!r} version {version}: {error}") from None
    else:
        fetched = fetched_like(out.contents(), out.value)
    fetched.version, fetched.run, fetched.meta = version, run, decode_meta(meta)
    fetched.bytes_received = received
    return fetched


class _Fetch(Future[Any]):
    """For a fetch that serves, or that has a nested `out`."""

    __slots__ = "_fetch", "_out", "_serves_unseen"

    def __init__(self, fetch: _core.Transfer, out: Out | None, serves: bool) -> None:
        super().__init__(fetch)
        self._fetch, self._out, self._serves_unseen = fetch, out, serves

    def done(self) -> bool:
        """Whoever sees it done finds the plain values in `out`, beside the new tensors."""
        done = super().done()
        if done and isinstance(self._out, NestedOut) and self._fetch.ok():
            with contextlib.suppress(Exception):  # Taking the result raises it.
                self._out.complete()
        return done

    def wait(self, timeout: Timeout = None) -> Any:
        result = super().wait(timeout)
        self._serves_unseen = False
        return result

    def _give_up(self) -> Generator[Any, None, None]:
        """The task has no publication to retire, and will take `out` to be free."""
        yield from super()._give_up()
        if self._serves_unseen and self._fetch.ok():
            self._serves_unseen = False
            retiring = in_background("retire", lambda: self._fetch.value().retire(0))
            yield from retiring._until_done_regardless()

    def _may_finish_here(self) -> bool:
        return not (self._serves_unseen and running_loop())  # Retiring waits for the master.


class Weights(Publishing):
    """`Session`'s methods for readers."""

    def __init__(self, native: _core.Session, device: str) -> None:
        super().__init__(native, device)
        # What each module serves. If its state dict holds copies, no later fetch overwrites those.
        self._served_by_module: WeakKeyDictionary[Any, dict[str, _core.Publication]] = (
            WeakKeyDictionary()
        )

    def wait_version(self, name: str, *, after: int | None = None, timeout: Timeout = None) -> int:
        """Waits until a version above `after` is visible, and returns the highest.

        Once after the publishers have restarted, it returns their new run's whatever `after` is.
        """
        after = None if after is None else int64(after, "after")
        return _core.wait_version(self._native, text(name, "name"), after, seconds(timeout))

    iwait_version = nonblocking(wait_version)

    @overload
    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: Any = None,
        cast: bool = False,
        serve: Literal[False] = False,
        delta: bool = True,
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Fetched: ...

    @overload
    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: Any = None,
        cast: bool = False,
        serve: Literal[True],
        delta: bool = True,
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Publication: ...

    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: Any = None,
        cast: bool = False,
        serve: bool = False,
        delta: bool = True,
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Fetched | Publication:
        """Gets exactly one version: that one, or the latest. It waits for one still to come.

        out: A module, dict or nested value to fill, as for `publish`. It takes the parts that it
            has keys for. Without it every tensor is allocated whole, on `device` or in host memory.
        cast: Lets float16, bfloat16, float32, float64 and the float8 dtypes be fetched as one
            another. No scale is applied.
        serve: Lets others fetch from this worker, and returns that publication. A later fetch into
            the same memory retires it.
        delta: If an earlier fetch filled `out`, only the changes move where that is quicker.
        """
        into = None if out is None else out_of(out, skip_non_tensors)
        with Viewer(stream, writes=True, blocks=not serve) as viewer:
            outcome = self._fetch(
                name, version, into, cast, serve, delta, device, skip_non_tensors, timeout, viewer
            ).finish()
        if into:
            into.complete()
        return self._fetched(name, into, outcome)

    def ifetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: Any = None,
        cast: bool = False,
        serve: bool = False,
        delta: bool = True,
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `fetch`, without waiting. Plain values reach `out` once it is seen to be done."""
        into = None if out is None else out_of(out, skip_non_tensors)
        with Viewer(stream, writes=True) as viewer:
            transfer = self._fetch(
                name, version, into, cast, serve, delta, device, skip_non_tensors, timeout, viewer
            )
            convert = functools.partial(self._fetched, name, into)
            then = into.complete if into else None
            held = None if serve else viewer
            if not serve and not isinstance(into, NestedOut):
                return future_of(transfer, self, convert, held, then=then)
            transfer.detach(self, held, convert, then)
            return _Fetch(transfer, into, bool(serve))

    def prefetch(
        self,
        name: str,
        *,
        out: Any,
        version: int | None = None,
        cast: bool = False,
        staging_limit: int = 4 << 30,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Update:
        """Receives and checks a version in the background. `out` changes only in `apply`.

        It takes a delta wherever there is one, and retires what `out` serves.

        staging_limit: The most bytes of host memory for parts that have no delta.
        """
        if out is None:
            raise TypeError("prefetch needs `out`")
        into = out_of(out, skip_non_tensors)
        module = into.module
        served = None if module is None else self._served_by_module.get(module, {}).get(name)

        def finish() -> None:
            into.complete()
            if served and not served.retired:  # It serves copies, which the prefetch did not see.
                self._forget_off_loop([served])

        with Viewer(stream, writes=True) as viewer:
            start = functools.partial(
                _core.prefetch,
                self._native,
                text(name, "name"),
                view_shards(into.tensors, viewer, skip_non_tensors),
                _version(version),
                bool(cast),
                _size(staging_limit, "staging_limit"),
                seconds(timeout),
                viewer.stream,
            )
            on_streams = one_for_each_stream(local_tensors(into.tensors))
            future: Future[_core.Update] = future_of(start_checked(into, start), self)
            result = functools.partial(_fetched_of, name, into)
            return Update(future, viewer, on_streams, finish, result)

    def inspect(
        self, name: str, version: int | None = None, *, timeout: Timeout = None
    ) -> VersionInfo:
        """The names, shapes and dtypes of the version that `fetch` would get."""
        return version_info(
            _core.inspect(self._native, text(name, "name"), _version(version), seconds(timeout))
        )

    iinspect = nonblocking(inspect)

    def stream(
        self,
        name: str,
        version: int | None = None,
        *,
        device: Any = None,
        buffer_size: int = 256 << 20,
        timeout: Timeout = None,
    ) -> TensorStream:
        """Waits for a version as `fetch` does, and returns an iterator of its named tensors.

        buffer_size: How many bytes it reads ahead. A larger tensor comes alone.
        timeout: For the version, and then for each part.
        """
        native = _core.stream(
            self._native,
            text(name, "name"),
            _version(version),
            self._name_of(device),
            _size(buffer_size, "buffer_size"),
            seconds(timeout),
        )
        return TensorStream(native, self)

    istream = nonblocking(stream, undo=TensorStream.close)

    def _fetch(
        self,
        name: str,
        version: int | None,
        out: Out | None,
        cast: bool,
        serve: bool,
        delta: bool,
        device: Any,
        skip_non_tensors: bool,
        timeout: Timeout,
        viewer: Viewer,
    ) -> _core.Transfer:
        start = functools.partial(
            _core.fetch,
            self._native,
            text(name, "name"),
            None if out is None else view_shards(out.tensors, viewer, skip_non_tensors),
            _version(version),
            bool(cast),
            bool(serve),
            bool(delta),
            self._name_of(device),
            seconds(timeout),
            viewer.stream,
        )
        return start_checked(out, start)

    def _fetched(self, name: str, out: Out | None, outcome: Any) -> Fetched | Publication:
        """It may run on an event loop's thread."""
        native = outcome[-1]
        try:
            fetched = _fetched_of(name, out, outcome)
        except BaseException:
            self._forget_off_loop([] if native is None else [native])
            raise
        self._forget_drained()
        if out is not None and out.module is not None:
            self._replace_served(out.module, name, fetched, native)
        if native is None:
            return fetched
        self._publications.add(native)
        return Publication(native, self, name, fetched, fetched.meta)

    def _replace_served(
        self, module: Any, name: str, fetched: Fetched, native: _core.Publication | None
    ) -> None:
        known = self._served_by_module.get(module, {})
        served = {its_name: each for its_name, each in known.items() if not each.drained}
        earlier = served.get(name)
        if earlier and (native or (earlier.run, earlier.version) != (fetched.run, fetched.version)):
            self._forget_off_loop([served.pop(name)], _DRAIN)
        if native is not None:
            served[name] = native
        self._served_by_module[module] = served
