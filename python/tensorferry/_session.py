"""Sending and receiving."""

import functools
import sys
import weakref
from dataclasses import dataclass
from typing import Any, Final

from . import _core
from ._arguments import Timeout, decode_meta, encode_meta, seconds, text
from ._future import Future, finish
from ._results import to_python
from ._views import Viewer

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
    """This end's network interface or RDMA ports, if any."""
    fallback_reason: str
    """Why nothing faster is used; empty on the fastest path."""
    gpu: str
    """For this end's GPU memory: gpudirect, cuda_ipc, staged, or none."""
    gpu_fallback_reason: str


def _value(out: object, outcome: "_core.Received") -> Any:
    if out is not None:
        return out
    tensors = outcome[2]
    if isinstance(tensors, dict):
        return {name: to_python(tensor) for name, tensor in tensors.items()}
    return to_python(tensors)


def _message(out: object, outcome: "_core.Received") -> Message:
    return Message(_value(out, outcome), outcome[0], decode_meta(outcome[1]))


def _nothing(_outcome: None) -> None:
    return None


class Session:
    """A worker's hold on a session, from `Worker.join`. Any thread may use it.

    Sends and receives match by source, destination, name and step, first in, first out. Each takes
    a `timeout` in seconds, by default the worker's, and starts after the work that is on the CUDA
    `stream`, by default the current one.
    """

    name: str

    def __init__(self, native: _core.Session, name: str, worker: object, device: str) -> None:
        self._native = native
        self._worker = worker  # Dropping that would stop it.
        self._device = device
        self.name = name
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
        """Sends a tensor or a dict of tensors, and returns once the worker `to` holds it.

        That may be only after its receive is posted, so an exchange needs `isend`. `meta` is bytes,
        or what JSON can hold, up to 64 KiB.
        """
        finish(self._send(name, value, to, step, meta, timeout, stream))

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
        return Future(self._send(name, value, to, step, meta, timeout, stream), self, _nothing)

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
        return _value(out, finish(self._recv(name, source, step, out, device, timeout, stream)))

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
        transfer = self._recv(name, source, step, out, device, timeout, stream)
        return Future(transfer, self, functools.partial(_value, out))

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
        return _message(out, finish(self._recv(name, source, step, out, device, timeout, stream)))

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
        transfer = self._recv(name, source, step, out, device, timeout, stream)
        return Future(transfer, self, functools.partial(_message, out))

    def end(self, name: str, to: str, *, timeout: Timeout = None) -> None:
        """Ends the stream `name` to one worker, at every step, after what was already sent."""
        finish(self._native.end(text(name, "name"), text(to, "to"), seconds(timeout)))

    def members(self, job: str | None = None) -> list[str]:
        """The members' full names in order, of one job or of all."""
        return self._native.members(job or "")

    def path_to(self, peer: str, *, timeout: Timeout = None) -> Path:
        """Opens the link to `peer` if need be, and says what it uses."""
        return Path(*self._native.path_to(text(peer, "peer"), seconds(timeout)))

    def abort_step(self, step: int, reason: str = "the step was cleaned up") -> None:
        """Fails this worker's transfers at `step`, now and later, and drops its messages."""
        self._native.abort_step(step, reason)

    def abort(self, reason: str = "aborted") -> None:
        """Fails all of this worker's transfers with `Aborted`, and leaves."""
        self._native.abort(reason)

    def leave(self) -> None:
        """Gives up this hold. With its last one, the worker's transfers here are cancelled."""
        self._native.leave()

    def close(self, *, timeout: Timeout = None) -> None:
        """Ends the session for every member."""
        self._native.close(seconds(timeout))

    def _send(
        self, name: str, value: Any, to: str, step: int, meta: Any, timeout: Timeout, stream: Any
    ) -> _core.Transfer:
        viewer = Viewer(stream, writes=False)
        views = viewer.view_all(value)
        raw = b"" if meta is None else encode_meta(meta)
        return self._native.send(
            text(name, "name"), views, text(to, "to"), step, raw, seconds(timeout), viewer.stream
        )

    def _recv(
        self,
        name: str,
        source: str,
        step: int,
        out: Any,
        device: Any,
        timeout: Timeout,
        stream: Any,
    ) -> _core.Transfer:
        viewer = Viewer(stream, writes=True)
        views = None if out is None else viewer.view_all(out)
        where = "" if device is None else self._name_of(device)
        return self._native.recv(
            text(name, "name"),
            views,
            text(source, "source"),
            step,
            where,
            seconds(timeout),
            viewer.stream,
        )

    def _name_of(self, device: object) -> str:
        if isinstance(device, int):
            return f"cuda:{device}"
        if str(device) != "cuda":
            return str(device)
        torch = sys.modules.get("torch")
        if self._device == "cpu" and torch and torch.cuda.is_initialized():
            return f"cuda:{torch.cuda.current_device()}"
        return "cuda" if self._device == "cpu" else self._device
