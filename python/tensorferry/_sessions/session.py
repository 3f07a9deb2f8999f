"""Sending and receiving."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from .. import _core
from .._common.arguments import Timeout, decode_meta, encode_meta, seconds, text, whole
from .._common.events import logger
from .._errors import Aborted, Cancelled, Error
from .._tensors.modules import destination_of, tensors_of
from .._tensors.results import to_python
from .._tensors.views import Viewer, Views, is_known
from .future import Future, finish
from .steps import Steps
from .watch import MemberWatch

T = TypeVar("T")
_Received = tuple[str, bytes, Any]  # The source, meta, and a native tensor or a dict of them.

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


def _value(out: object, outcome: _Received) -> Any:
    if out is not None:
        return out
    tensors = outcome[2]
    if isinstance(tensors, dict):
        return {name: to_python(tensor) for name, tensor in tensors.items()}
    return to_python(tensors)


def _message(out: object, outcome: _Received) -> Message:
    return Message(_value(out, outcome), outcome[0], decode_meta(outcome[1]))


def _nothing(_outcome: None) -> None:
    return None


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
        with Viewer(stream, writes=False, blocks=True) as viewer:
            finish(self._send(name, value, to, step, meta, timeout, viewer))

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
        with Viewer(stream, writes=False) as viewer:
            transfer = self._send(name, value, to, step, meta, timeout, viewer)
            return Future(transfer, self, _nothing, viewer)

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
        return self._recv(_value, name, source, step, out, device, timeout, stream)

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
        return self._irecv(_value, name, source, step, out, device, timeout, stream)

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
        return self._recv(_message, name, source, step, out, device, timeout, stream)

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
        return self._irecv(_message, name, source, step, out, device, timeout, stream)

    def end(self, name: str, to: str, *, timeout: Timeout = None) -> None:
        """Ends the stream `name` to one worker, at every step, after what was already sent."""
        finish(self._native.end(text(name, "name"), text(to, "to"), seconds(timeout)))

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

    def _send(
        self,
        name: str,
        value: Any,
        to: str,
        step: int,
        meta: Any,
        timeout: Timeout,
        viewer: Viewer,
    ) -> _core.Transfer:
        views = viewer.view_all(value if is_known(value) else tensors_of(value))
        raw = b"" if meta is None else encode_meta(meta)
        return self._native.send(
            text(name, "name"),
            views,
            text(to, "to"),
            whole(step, "step"),
            raw,
            seconds(timeout),
            viewer.stream,
        )

    def _recv(
        self,
        convert: Callable[[Any, Any], T],
        name: str,
        source: str,
        step: int,
        out: Any,
        device: Any,
        timeout: Timeout,
        stream: Any,
    ) -> T:
        tensors, then = (out, None) if out is None or is_known(out) else destination_of(out)
        with Viewer(stream, writes=True, blocks=True) as viewer:
            views = None if out is None else viewer.view_all(tensors)
            transfer = self._post(name, source, step, views, device, timeout, viewer)
            outcome = finish(transfer, self._unreceive)
            try:
                if then:
                    then()
                return convert(out, outcome)
            except KeyboardInterrupt:  # Just as the message came.
                self._unreceive(transfer)
                raise

    def _irecv(
        self,
        convert: Callable[[Any, Any], T],
        name: str,
        source: str,
        step: int,
        out: Any,
        device: Any,
        timeout: Timeout,
        stream: Any,
    ) -> Future[T]:
        tensors, then = destination_of(out)
        with Viewer(stream, writes=True) as viewer:
            views = None if out is None else viewer.view_all(tensors)
            return Future(
                self._post(name, source, step, views, device, timeout, viewer),
                self,
                functools.partial(convert, out),
                viewer,
                then=then,
                unreceive=self._unreceive,
                is_wanted=out is not None,
            )

    def _post(
        self,
        name: str,
        source: str,
        step: int,
        views: Views | None,
        device: Any,
        timeout: Timeout,
        viewer: Viewer,
    ) -> _core.Transfer:
        where = "" if device is None else self._name_of(device)
        return self._native.recv(
            text(name, "name"),
            views,
            text(source, "source"),
            whole(step, "step"),
            where,
            seconds(timeout),
            viewer.stream,
        )

    def _unreceive(self, transfer: _core.Transfer) -> None:
        try:
            self._native.unreceive(transfer)
        except (Aborted, Cancelled):  # No receive can follow.
            transfer.cancel()
        except Error as error:
            transfer.cancel()
            logger.warning("the message of a cancelled receive may be lost: %s", error)
