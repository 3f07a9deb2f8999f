"""Sending and receiving."""

import weakref
from dataclasses import dataclass
from typing import Any, Final

from .. import _core
from .._common.arguments import Timeout, decode_meta, encode_meta, seconds, text, whole
from .._tensors.modules import destination_of, tensors_of
from .future import Future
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


def _message(received: tuple[Any, str, bytes], out: object = None) -> Message:
    allocated, source, meta = received
    return Message(allocated if out is None else out, source, decode_meta(meta))


_core.set_message_hooks(tensors_of, destination_of, _message)


class Session(Steps):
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
        to: str,
        *,
        step: int = 0,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> None:
        """Sends a tensor, a dict of them or a module, and returns once the worker `to` holds it.

        That may be only after its receive is posted, so an exchange needs `isend`. `meta` is bytes,
        or what JSON can hold, up to 64 KiB.
        """
        raw = None if meta is None else encode_meta(meta)
        _core.send(self._native, name, value, to, step, raw, timeout, stream)

    def isend(
        self,
        name: str,
        value: Any,
        to: str,
        *,
        step: int = 0,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[None]:
        """As `send`, without waiting. The tensors must stay unchanged until the future is done."""
        raw = None if meta is None else encode_meta(meta)
        return Future(_core.isend(self, name, value, to, step, raw, timeout, stream))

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
        """Receives a tensor or a dict of tensors from the worker `source`, or from `ANY`.

        It fills and returns `out`, which must have the message's names, dtypes and shapes. Without
        `out` it allocates: on `device`, or the device that the sender named, or in host memory.
        Raises `EndOfStream` once the source has called `end`.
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

    def members(self, job: str | None = None) -> list[str]:
        """The members' full names in order, of one job or of all."""
        return self._native.members(job or "")

    def watch(self, *, timeout: Timeout = None) -> MemberWatch:
        """Iterates over who joins, leaves and dies from now on. `timeout` is for each change."""
        return MemberWatch(self._native.watch(), self, seconds(timeout))

    def barrier(self, name: str, *, job: str | None = None, timeout: Timeout = None) -> None:
        """Returns once every member, or every one of `job`, has called it with this name.

        It fails, naming who is missing, at the timeout or when one of them departs.
        """
        self._native.barrier(text(name, "name"), job or "", seconds(timeout))

    def path_to(self, peer: str, *, timeout: Timeout = None) -> Path:
        """Opens the link to `peer` if need be, and says what it uses."""
        return Path(*self._native.path_to(text(peer, "peer"), seconds(timeout)))

    def abort_step(self, step: int, reason: str = "the step was cleaned up") -> None:
        """Fails this worker's transfers at `step`, now and later, and drops its messages."""
        self._native.abort_step(whole(step, "step"), str(reason))

    def abort(self, reason: str = "aborted") -> None:
        """Fails all of this worker's transfers with `Aborted`, and leaves."""
        self._native.abort(str(reason))
        self._stop_sharing()

    def leave(self) -> None:
        """Gives up this hold. With its last one, the worker's transfers here are cancelled."""
        self._native.leave()
        self._stop_sharing()

    def close(self, *, timeout: Timeout = None) -> None:
        """Ends the session for every member. Repeatable."""
        self._native.close(seconds(timeout))
        self._stop_sharing()
