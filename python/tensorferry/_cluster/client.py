"""`Client`: manages a cluster through its master."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .. import _core
from .._common import events
from .._common.arguments import (
    Cluster,
    Timeout,
    seconds,
    session_options,
    strings,
    text,
    whole,
)
from .._common.credentials import FilePath, Tls, credentials
from .._errors import Cancelled, InvalidArgument
from .._graphs.graph import Graph, native_graph
from .._jobs.client_calls import JobCalls
from .._sessions.background import nonblocking
from .._sessions.session import Path
from .trace import Trace


@dataclass(frozen=True)
class SessionInfo:
    name: str
    version: int
    """Rises by one with each extension, join and departure."""
    members: list[str]
    nodes: int = 0
    """Of its graph."""
    steps: int = 0
    """This and the next two only from `describe`. Callers tell them with their heartbeats."""
    failed_steps: int = 0
    step_latencies: list[float] = field(default_factory=list, repr=False)
    """Seconds, of the last 1,000 steps, oldest first."""


@dataclass(frozen=True)
class OpInfo:
    name: str
    inputs: list[str]
    outputs: list[str]
    on_host: bool
    on_gpu: bool
    workers: list[str]
    """Empty for a built-in op, which every worker has."""
    kind: str = "kernel"
    """Or "source" or "sink"."""


@dataclass(frozen=True)
class WorkerInfo:
    name: str
    address: str
    devices: list[str]
    error: str
    """Why the worker did not tell the rest; empty if it did."""
    sessions: list[str]
    links: dict[str, Path]
    lame_duck: bool


@dataclass(frozen=True)
class WaitInfo:
    """Something that has begun and not ended. The texts are for people, and may change."""

    worker: str
    session: str
    what: str
    cause: str
    seconds: float


@dataclass(frozen=True)
class PublicationInfo:
    """A version that some worker offers. Each list of workers has at most 100."""

    session: str
    name: str
    version: int
    bytes: int
    """Publishers of the same shards count once."""
    publishers: list[str]
    """Those that still hold it."""
    missing_publishers: int
    """How many have yet to publish it."""
    servers: list[str]
    """Readers that serve it."""
    readers: list[str]
    """Those that have fetched it."""
    reader_count: int
    reading: list[str]
    """This and `bytes_sent` are from the publishers and servers that answered."""
    bytes_sent: int
    seconds: float


@dataclass(frozen=True)
class PoolInfo:
    worker: str
    session: str
    name: str
    blocks: int
    bytes: int
    leases: int


@dataclass(frozen=True)
class LeaseInfo:
    worker: str
    """The pool's owner."""
    session: str
    pool: str
    id: str
    """The end of its ticket: enough to tell it from others, and too little to use it."""
    blocks: int
    holders: list[str]
    """Those that have claimed or used it, and not released it."""
    claimed: bool
    seconds: float


@dataclass(frozen=True)
class MessageInfo:
    """A message that has reached `worker`, and that no receive has taken."""

    worker: str
    session: str
    source: str
    name: str
    step: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class ClusterInfo:
    workers: list[WorkerInfo]
    sessions: list[SessionInfo]
    waits: list[WaitInfo]
    """Longest first: up to 100 from each worker, and as many from the master."""
    waiting: int
    """How many there are in all."""
    versions: list[PublicationInfo] = field(default_factory=list)
    """The oldest 1,000, oldest first."""
    pools: list[PoolInfo] = field(default_factory=list)
    """This and the next two have up to 100 from each worker. Those two are oldest first."""
    leases: list[LeaseInfo] = field(default_factory=list)
    unreceived: list[MessageInfo] = field(default_factory=list)
    version_count: int = 0
    """This and the rest count all, listed or not."""
    pool_count: int = 0
    lease_count: int = 0
    unreceived_count: int = 0
    unreceived_bytes: int = 0


class Client(JobCalls):
    """Manages sessions, datasets and jobs from a program that need not be a worker.

    Calls wait up to `timeout` seconds for an absent master. `token` and `tls` are as for `Master`.
    Without them, `insecure` trusts a master of another user of the host. An argument that is left
    as None takes its TENSORFERRY_* variable, if that is set.
    """

    def __init__(
        self,
        master: str | None = None,
        *,
        timeout: Timeout = None,
        token: str | None = None,
        tls: Tls | None = None,
        insecure: bool | None = None,
    ) -> None:
        events.start()
        self._open: _core.Client | None = _core.connect(
            {"master": master, "timeout": seconds(timeout), "insecure": insecure}
            | credentials(token, tls)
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
        cluster: Cluster | None = None,
        graph: Graph | None = None,
        isolated: bool = True,
        fail_fast: bool = False,
        lease: Timeout = None,
        timeout: Timeout = None,
    ) -> SessionInfo:
        """Makes a session of the workers that match `filters`, or of all. This client holds it.

        `cluster` gives workers other names in this session, and takes no others. It has each one's
        address or registered name: {"ps/0": "10.0.0.5:7001"}, or {"ps": ["pool/3", "pool/7"]}.
        A `graph` with a constant of 4 KiB or more needs a worker to carry it: see `Session.extend`.
        """
        options = session_options(filters, cluster, isolated, fail_fast, lease)
        name = text(name, "name")
        nodes = native_graph(Graph() if graph is None else graph)
        return SessionInfo(*self._native.create_session(name, nodes, options, seconds(timeout)))

    def extend_session(
        self,
        name: str,
        filters: str | Iterable[str] = (),
        *,
        version: int,
        graph: Graph | None = None,
        timeout: Timeout = None,
    ) -> SessionInfo:
        """Adds the workers that match, and nodes. Raises `Aborted` unless `version` is current."""
        name = text(name, "name")
        if whole(version, "version") not in range(1 << 64):
            raise InvalidArgument(f"{version} is not a session's version")
        nodes = native_graph(Graph() if graph is None else graph)
        return SessionInfo(
            *self._native.extend_session(name, version, nodes, strings(filters), seconds(timeout))
        )

    def close_session(self, name: str, *, timeout: Timeout = None) -> None:
        """Ends it for every member."""
        self._native.close_session(text(name, "name"), seconds(timeout))

    def reset(
        self,
        containers: str | Iterable[str] = (),
        filters: str | Iterable[str] = (),
        *,
        timeout: Timeout = None,
    ) -> None:
        """Clears resource containers on the matching workers, or all, and closes their sessions."""
        self._native.reset(strings(containers), strings(filters), seconds(timeout))

    def coordinate(
        self, hook: Callable[[list[str]], object], *, timeout: Timeout = None
    ) -> list[str]:
        """Waits until there are lame ducks, calls `hook` with their names, and tells them to go.

        Their sessions work while it runs, so it can save a checkpoint. If it raises, they stay.
        `icoordinate` calls it on another thread.
        """
        coordination = _core.Coordination(self._native, seconds(timeout))
        try:
            names = coordination.await_lame_ducks()
            hook(list(names))
            coordination.dismiss()
        finally:
            del coordination  # A traceback would keep its thread.
        return names

    def shutdown_worker(self, name: str, *, timeout: Timeout = None) -> None:
        """Tells a worker to drain and stop."""
        self._native.shutdown_worker(text(name, "name"), seconds(timeout))

    def shutdown_master(self, *, timeout: Timeout = None) -> None:
        """Stops the master. Transfers between connected workers go on."""
        self._native.shutdown_master(seconds(timeout))

    def list_devices(self, session: str | None = None, *, timeout: Timeout = None) -> list[str]:
        """The full names of a session's devices, or of all."""
        return self._native.list_devices(session or "", seconds(timeout))

    def list_ops(self, session: str | None = None, *, timeout: Timeout = None) -> list[OpInfo]:
        """The ops that a session's graph can use, or those of all workers, by name."""
        return [OpInfo(*row) for row in self._native.list_ops(session or "", seconds(timeout))]

    def describe(self, *, timeout: Timeout = None) -> ClusterInfo:
        """What `tensorferry status` shows."""
        workers, sessions, waits, waiting, versions, pools, leases, unreceived, totals = (
            self._native.describe(seconds(timeout))
        )
        return ClusterInfo(
            [
                WorkerInfo(*row[:5], {peer: Path(*path) for peer, path in row[5].items()}, row[6])
                for row in workers
            ],
            [SessionInfo(*row) for row in sessions],
            [WaitInfo(*row) for row in waits],
            waiting,
            [PublicationInfo(*row) for row in versions],
            [PoolInfo(*row) for row in pools],
            [LeaseInfo(*row) for row in leases],
            [MessageInfo(*row) for row in unreceived],
            *totals,
        )

    def trace(self, path: FilePath, *, timeout: Timeout = None) -> Trace:
        """Has the master and its workers record transfers, steps and tasks, for Perfetto.

        The file is written at the end of a `with` block, or by `finish`. Workers that start later
        are included. One trace records at a time.
        """
        return Trace(self._native.start_trace(os.fsencode(path), seconds(timeout)))

    icreate_session = nonblocking(create_session)
    iextend_session = nonblocking(extend_session)
    iclose_session = nonblocking(close_session)
    ireset = nonblocking(reset)
    icoordinate = nonblocking(coordinate)
    ishutdown_worker = nonblocking(shutdown_worker)
    ishutdown_master = nonblocking(shutdown_master)
    ilist_devices = nonblocking(list_devices)
    ilist_ops = nonblocking(list_ops)
    idescribe = nonblocking(describe)
    itrace = nonblocking(trace)

    def close(self) -> None:
        """Lets go of its sessions. Repeatable."""
        self._open = None
