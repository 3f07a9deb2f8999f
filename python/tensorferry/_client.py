"""The control plane's own calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from . import _core, _events
from ._arguments import DEFAULT_TIMEOUT, Timeout, seconds, seconds_or, strings, text
from ._errors import Cancelled
from ._session import Path


@dataclass(frozen=True)
class SessionInfo:
    name: str
    version: int
    """Rises by one with each extension, join and departure."""
    members: list[str]


@dataclass(frozen=True)
class WorkerInfo:
    name: str
    address: str
    devices: list[str]
    error: str
    """Why the worker did not tell the rest; empty if it did."""
    sessions: list[str]
    links: dict[str, Path]


@dataclass(frozen=True)
class ClusterInfo:
    workers: list[WorkerInfo]
    sessions: list[SessionInfo]


class Client:
    """Manages sessions from a program that need not be a worker.

    Calls wait up to `timeout` seconds for an absent master.
    """

    def __init__(self, master: str, *, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
        _events.start()
        self._open: _core.Client | None = _core.connect(
            text(master, "master"), seconds_or(timeout, DEFAULT_TIMEOUT)
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _native(self) -> _core.Client:
        if self._open is None:
            raise Cancelled("this client is closed")
        return self._open

    def create_session(
        self,
        name: str,
        filters: str | Iterable[str] = (),
        *,
        isolated: bool = True,
        fail_fast: bool = False,
        lease: Timeout = None,
        timeout: Timeout = None,
    ) -> SessionInfo:
        """Makes a session of the workers that match `filters`, or of all. This client holds it."""
        options = strings(filters), isolated, fail_fast, seconds(lease)
        return SessionInfo(*self._native.create_session(name, options, seconds(timeout)))

    def extend_session(
        self, name: str, filters: str | Iterable[str], *, version: int, timeout: Timeout = None
    ) -> SessionInfo:
        """Adds the workers that match. Raises `Aborted` unless `version` is the current one."""
        return SessionInfo(
            *self._native.extend_session(name, version, strings(filters), seconds(timeout))
        )

    def close_session(self, name: str, *, timeout: Timeout = None) -> None:
        """Ends it for every member."""
        self._native.close_session(name, seconds(timeout))

    def list_devices(self, session: str | None = None, *, timeout: Timeout = None) -> list[str]:
        """The full names of a session's devices, or of all."""
        return self._native.list_devices(session or "", seconds(timeout))

    def describe(self, *, timeout: Timeout = None) -> ClusterInfo:
        """What `tensorferry status` shows."""
        workers, sessions = self._native.describe(seconds(timeout))
        return ClusterInfo(
            [
                WorkerInfo(*row[:5], {peer: Path(*path) for peer, path in row[5].items()})
                for row in workers
            ],
            [SessionInfo(*row) for row in sessions],
        )

    def close(self) -> None:
        """Lets go of its sessions. Repeatable."""
        self._open = None
