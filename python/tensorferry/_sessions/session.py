"""Sending and receiving."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final

from .. import _core
from .._common.arguments import (
    Timeout,
    clamped,
    decode_meta,
    encode_meta,
    seconds,
    strings,
    text,
    whole,
)
from .._tensors.destination import Destination
from .._tensors.nested import flatten, rebuild
from .background import AsyncExit, nonblocking
from .future import Future, future_of
from .steps import Steps
from .watch import MemberWatch

ANY: Final[str] = _core.ANY
"""As `source`: whichever member sends first."""


@dataclass(frozen=True)
class Message:
    """What `recv_message` returns."""

    value: Any
    """As from `recv`."""
    source: str
    """The sender's full name."""
    meta: Any


@dataclass(frozen=True)
class Path:
    """How tensors get from one worker to another."""

    transport: str
    """One of rdma, shm, tcp, and local."""
    interface: str
    """This end's network interfaces or RDMA ports, if any."""
    fallback_reason: str
    """Why nothing faster is used; empty on the fastest path."""
    gpu: str
    """For this end's GPU memory: gpudirect, cuda_ipc, staged, or none."""
    gpu_fallback_reason: str
    encrypted: bool = False
    """Whether the tensors' bytes are encrypted, which only tcp can do."""


def _destination_of(out: object) -> Destination | None:
    destination = Destination(out)
    return None if destination.is_lone else destination


def _value(allocated: object, out: object) -> object:
    if out is None:
        return allocated
    return out.value if isinstance(out, Destination) else out


def _message(received: tuple[Any, str, bytes], out: object = None) -> Message:
    allocated, source, meta = received
    return Message(_value(allocated, out), source, decode_meta(meta))


_core.set_message_hooks(flatten, rebuild, _destination_of, _value, _message)


class Session(Steps, AsyncExit):
    """A worker's hold on a session, from `Worker.join`. Any thread may use it.

    Sends and receives match by source, destination, name and step, first in, first out. Each takes
    a `timeout` in seconds, by default the worker's, and starts after the work that is on the CUDA
    `stream`, by default the current one.
    """

    name: str
    worker_name: str
    """What this session calls this worker, which a cluster definition may have renamed."""

    def __init__(self, native: _core.Session, name: str, worker: object, device: str) -> None:
        super().__init__(native, device)
        self._worker = worker  # Dropping that would stop it.
        self.name = name
        self.worker_name = native.worker_name
        weakref.finalize(self, native.leave).atexit = False  # type: ignore[misc, unused-ignore]

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.leave()

    def __repr__(self) -> str:
        return f"<tensorferry.Session {self.name!r}>"

    def send(
        self,
        name: str,
        value: Any,
        to: str | list[str] | tuple[str, ...],
        *,
        step: int = 0,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> None:
        """Sends a value, and returns once the worker `to` holds it. To a list, it is a `broadcast`.

        That may be only after its receive is posted, so an exchange needs `isend`. A value is a
        tensor, a module, a number, str, bytes or None, or dicts, lists, tuples and dataclasses of
        those. `meta` is bytes, or what JSON can hold, up to 64 KiB.
        """
        raw = None if meta is None else encode_meta(meta)
        _core.send(self._native, name, value, to, step, raw, timeout, stream)

    def isend(
        self,
        name: str,
        value: Any,
        to: str | list[str] | tuple[str, ...],
        *,
        step: int = 0,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[None]:
        """As `send`, without waiting. The tensors must stay unchanged until the future is done."""
        raw = None if meta is None else encode_meta(meta)
        return Future(_core.isend(self, name, value, to, step, raw, timeout, stream))

    def broadcast(
        self,
        name: str,
        value: Any,
        to: str | Iterable[str] | None = None,
        *,
        step: int = 0,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> None:
        """Sends a value to many, who each `recv` it, and returns once all of them hold it.

        `to` is a worker or a filter such as "rollout/*", or several, and by default all the other
        members. Those whose receives are posted relay a large message to each other. If one fails,
        the others still get it, and then this raises.
        """
        raw = None if meta is None else encode_meta(meta)
        receivers = None if to is None else strings(to)
        _core.broadcast(self._native, name, value, receivers, step, raw, timeout, stream)

    def ibroadcast(
        self,
        name: str,
        value: Any,
        to: str | Iterable[str] | None = None,
        *,
        step: int = 0,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[None]:
        """As `broadcast`, without waiting. The tensors must stay unchanged until it is done."""
        raw = None if meta is None else encode_meta(meta)
        receivers = None if to is None else strings(to)
        return Future(_core.ibroadcast(self, name, value, receivers, step, raw, timeout, stream))

    def recv(
        self,
        name: str,
        source: str,
        *,
        step: int = 0,
        out: Any = None,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Any:
        """Receives a value from `source`: a worker, a filter such as "rollout/*", or `ANY`.

        It fills and returns `out`, whose tensors must have the places, dtypes and shapes of the
        message's. A tuple or frozen dataclass that gets other plain values is returned as a copy.
        Without `out` it allocates: on `device`, or the device that the sender named, or in host
        memory. Raises `EndOfStream` once the source has called `end`.
        """
        where = None if device is None else self._name_of(device)
        return _core.recv(self._native, name, source, step, out, where, timeout, stream)

    def irecv(
        self,
        name: str,
        source: str,
        *,
        step: int = 0,
        out: Any = None,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `recv`, without waiting."""
        where = None if device is None else self._name_of(device)
        return Future(_core.irecv(self, name, source, step, out, where, timeout, stream))

    def recv_message(
        self,
        name: str,
        source: str,
        *,
        step: int = 0,
        out: Any = None,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Message:
        """As `recv`, with the sender's name and `meta`."""
        where = None if device is None else self._name_of(device)
        message: Message = _core.recv_message(
            self._native, name, source, step, out, where, timeout, stream
        )
        return message

    def irecv_message(
        self,
        name: str,
        source: str,
        *,
        step: int = 0,
        out: Any = None,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[Message]:
        """As `recv_message`, without waiting."""
        where = None if device is None else self._name_of(device)
        return Future(_core.irecv_message(self, name, source, step, out, where, timeout, stream))

    def end(self, name: str, to: str, *, timeout: Timeout = None) -> None:
        """Ends the stream `name` to one worker, at every step, after what was already sent."""
        self._native.end(text(name, "name"), text(to, "to"), seconds(timeout)).finish()

    def iend(self, name: str, to: str, *, timeout: Timeout = None) -> Future[None]:
        """As `end`, without waiting."""
        return future_of(
            self._native.end(text(name, "name"), text(to, "to"), seconds(timeout)), self
        )

    def members(self, job: str | None = None) -> list[str]:
        """The members' full names in order, of one job or of all."""
        return self._native.members(job or "")

    def watch(self, *, timeout: Timeout = None) -> MemberWatch:
        """Iterates over who joins, leaves and dies from now on. `timeout` is for each change."""
        return MemberWatch(self._native.watch(), self, seconds(timeout))

    def barrier(
        self,
        name: str,
        *,
        job: str | None = None,
        count: int | None = None,
        timeout: Timeout = None,
    ) -> None:
        """Returns once every member, or every one of `job`, has called it with this name.

        With `count`, it returns once that many have, including members that have yet to join. All
        callers give the same count. It fails, naming who is missing, at the timeout or when one of
        them departs.
        """
        expected = None if count is None else clamped(count, "count")
        self._native.barrier(text(name, "name"), job or "", expected, seconds(timeout))

    ibarrier = nonblocking(barrier)

    def path_to(self, peer: str, *, timeout: Timeout = None) -> Path:
        """Opens the link to `peer` if need be, and says what it uses."""
        return Path(*self._native.path_to(text(peer, "peer"), seconds(timeout)))

    ipath_to = nonblocking(path_to)

    def abort_step(self, step: int, reason: str = "the step was cleaned up") -> None:
        """Fails this worker's transfers at `step`, now and later, and drops its messages."""
        self._native.abort_step(whole(step, "step"), str(reason))

    def abort(self, reason: str = "aborted") -> None:
        """Fails all of this worker's transfers with `Aborted`, and leaves."""
        self._native.abort(str(reason))
        self._stop_sharing()

    iabort = nonblocking(abort)

    def leave(self) -> None:
        """Gives up this hold. With its last one, the worker's transfers here are cancelled."""
        self._native.leave()
        self._stop_sharing()

    ileave = nonblocking(leave)

    def close(self, *, timeout: Timeout = None) -> None:
        """Ends the session for every member. Repeatable."""
        self._native.close(seconds(timeout))
        self._stop_sharing()

    iclose = nonblocking(close)
