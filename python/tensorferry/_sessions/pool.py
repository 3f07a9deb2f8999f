"""The owner's side of paged memory."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from .. import _core
from .._common.arguments import Timeout, block_index, seconds_or, text, whole
from .._errors import InvalidArgument
from .._tensors.views import stream_of
from .background import AsyncExit
from .future import Future, future_of

LeaseEnd = Literal["released", "expired", "revoked", "reader_died"]
_ENDS: tuple[LeaseEnd, ...] = "released", "expired", "revoked", "reader_died"
DEFAULT_TTL = 30.0


def make_ticket(ttl: Timeout = DEFAULT_TTL) -> str:
    """A ticket for `Pool.lease` to lease under within `ttl` seconds. It needs no worker.

    It serves once in each pool. A read, write or claim that comes before the lease waits for it.
    """
    return _core.make_ticket(seconds_or(ttl, DEFAULT_TTL))


def name_layers(layers: Any) -> Mapping[str, Any]:
    if isinstance(layers, list | tuple):
        return {str(place): layer for place, layer in enumerate(layers)}
    return layers if isinstance(layers, Mapping) else {"": layers}


class _LeaseFuture(Future[LeaseEnd]):
    __slots__ = ()

    def __del__(self) -> None:
        """Unlike a transfer, it holds no tensors, so there is nothing to wait for."""


class Lease:
    """Blocks that are lent out. Dropping this object does not end the lease."""

    ticket: str
    """Whoever in the session has it can use the lease."""

    def __init__(self, native: _core.Lease, pool: object) -> None:
        self._native = native
        self._pool = pool
        self.ticket = native.ticket

    @property
    def returned(self) -> Future[LeaseEnd]:
        """Done once it has ended and no peer uses the blocks any more. Its result says how."""
        transfer = self._native.returned()
        transfer.detach(self._pool, None, _ENDS.__getitem__, None)
        return _LeaseFuture(transfer)

    def revoke(self) -> None:
        """Ends it, and fails the transfers under way. Wait for `returned` before reusing blocks."""
        self._native.revoke()


class Pool(AsyncExit):
    """Tensors whose blocks peers can reach, from `Session.expose`.

    It lasts until `close`, the end of a `with`, or until its session is left, even if this object
    is dropped.
    """

    name: str

    def __init__(
        self, native: _core.Pool, name: str, sample: list[Any], close: Callable[[_core.Pool], None]
    ) -> None:
        self._native = native
        self._sample = sample  # Shows which streams are current.
        self._close = close
        self.name = name

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorferry.Pool {self.name!r}>"

    def lease(
        self,
        index: Iterable[int],
        *,
        ticket: str | None = None,
        ttl: Timeout = DEFAULT_TTL,
        readers: int = 1,
        stream: Any = None,
    ) -> Lease:
        """Lends those blocks until `readers` workers have released them.

        It expires after `ttl` seconds, unless a reader has claimed it. Readers wait for the work
        that is on `stream` now.

        `ticket` is one from `make_ticket`, and serves once. If it has expired, the lease has
        returned already.
        """
        if ticket == "":
            raise InvalidArgument("the ticket is empty")
        native = self._native.lease(
            block_index(index, "index"),
            seconds_or(ttl, DEFAULT_TTL),
            whole(readers, "readers"),
            stream_of(self._sample, stream),
            "" if ticket is None else text(ticket, "ticket"),
        )
        return Lease(native, self)

    def close(self) -> None:
        """Revokes every lease, and returns once no peer uses the tensors. Repeatable."""
        self._close(self._native)
        self._sample = []

    def iclose(self) -> Future[None]:
        """As `close`, without waiting. It is closed at once, so cancelling changes nothing."""
        return future_of(self._native.begin_closing(), self, then=self.close)
