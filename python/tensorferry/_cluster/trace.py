"""One timeline of a cluster's work."""

from dataclasses import dataclass

from .. import _core
from .._sessions.background import AsyncExit, nonblocking


@dataclass(frozen=True)
class TraceInfo:
    servers: list[str]
    """The workers' names, and "master"."""
    spans: int
    dropped: int
    """Spans for which there was no room."""
    problems: list[str]
    """The servers of which something may be missing, each with the cause."""


class Trace(AsyncExit):
    """A recording that `Client.trace` has begun. Dropped unfinished, it writes nothing."""

    def __init__(self, native: _core.Trace) -> None:
        self._native = native

    def __enter__(self) -> "Trace":
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()

    def finish(self) -> TraceInfo:
        """Ends the recording, and writes the file. Repeatable."""
        return TraceInfo(*self._native.finish())

    ifinish = nonblocking(finish)
