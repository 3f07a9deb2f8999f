"""What `prefetch` returns."""

import contextlib
import threading
from collections.abc import Callable, Generator
from typing import Any

from .. import _core
from .._common.arguments import Timeout, decode_meta
from .._errors import Error, FailedPrecondition
from .._tensors.views import Viewer, stream_of
from .background import AsyncExit
from .completion import Completion
from .future import Future
from .publication import Fetched


class Update(Completion["Update"], AsyncExit):
    """A version that arrives in the background, and changes `out` only in `apply`.

    It can be awaited. Its attributes wait until it has arrived. Dropping it discards it.
    """

    def __init__(
        self,
        future: Future[_core.Update],
        viewer: Viewer,
        stream_tensors: list[Any],
        on_written: Callable[[], None],
        to_fetched: Callable[[Any], Fetched],
    ) -> None:
        self._future: Future[_core.Update] | None = future
        self._viewer = viewer
        self._stream_tensors = stream_tensors
        self._on_written = on_written
        self._to_fetched = to_fetched
        self._writing = threading.RLock()  # `discard` must not let go of `out` meanwhile.

    def __enter__(self) -> "Update":
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()

    def __del__(self) -> None:
        if self._future is not None:
            self._future.cancel()

    def __await__(self) -> Generator[Any, None, "Update"]:
        yield from self._pending().__await__()
        return self

    def done(self) -> bool:
        """Whether it has arrived, failed or been discarded."""
        return self._future is None or self._future.done()

    def wait(self, timeout: Timeout = None) -> "Update":
        """Returns once `apply` would not wait, or raises the prefetch's error.

        `timeout` ends only this wait, with `StillPending`.
        """
        self._pending().wait(timeout)
        return self

    @property
    def version(self) -> int:
        return self._pending().wait().version

    @property
    def run(self) -> int:
        return self._pending().wait().run

    @property
    def meta(self) -> Any:
        return decode_meta(self._pending().wait().meta)

    @property
    def bytes_received(self) -> int:
        return self._pending().wait().bytes_received

    def apply(self, stream: Any = None) -> Fetched:
        """Writes the version to `out`, once. It needs no peer.

        If `out` has changed since the prefetch, it raises `FailedPrecondition` and writes nothing.
        """
        self.wait()
        with self._writing:
            native = self._pending().wait()
            was_written = native.written
            try:
                outcome = native.apply(stream_of(self._stream_tensors, stream))
            finally:  # Also after a Ctrl-C that came during the writes.
                if native.written and not was_written:
                    self._viewer.release()
                    self._on_written()
            return self._to_fetched(outcome)

    def discard(self) -> None:
        """Cancels it, frees what it has received, and lets go of `out`. Repeatable."""
        future, self._future = self._future, None
        if future is None:
            return
        future.cancel()
        with contextlib.suppress(Error):
            future.wait()
        with self._writing:
            self._viewer.release()

    def _when_done(self, notify: Callable[[], None]) -> None:
        future = self._future
        if future is None:
            notify()
        else:
            future._when_done(notify)

    def _pending(self) -> Future[_core.Update]:
        if self._future is None:
            raise FailedPrecondition("the update has been discarded")
        return self._future
