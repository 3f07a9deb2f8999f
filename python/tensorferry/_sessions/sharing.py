"""The part of a session that lets peers read tensors where they lie."""

from typing import Any

from .. import _core
from .._common.arguments import Timeout, seconds, text, whole
from .._tensors.views import Viewer, one_for_each_stream
from .future import Future, future_of
from .pool import Pool, name_layers
from .remote_pool import RemotePool
from .weights import Weights


class Sharing(Weights):
    """`Session`'s methods for pools."""

    def __init__(self, native: _core.Session, device: str) -> None:
        super().__init__(native, device)
        self._pools: set[_core.Pool] = set()  # They last even if their callers drop them.

    def expose(
        self,
        name: str,
        layers: Any,
        *,
        block_dim: int = 0,
        writable: bool = False,
        require_lease: bool = False,
        stream: Any = None,
    ) -> Pool:
        """Lets members read blocks of a tensor, or of a list or dict of them, without copying it.

        `block_dim` is the dimension that counts blocks. With `require_lease`, peers reach blocks
        only with a ticket.
        """
        named = name_layers(layers)
        with Viewer(stream, writes=writable, follows=True) as viewer:
            native = _core.expose(
                self._native,
                text(name, "name"),
                viewer.view_dict(named),
                whole(block_dim, "block_dim"),
                bool(writable),
                bool(require_lease),
                viewer.stream,
            )
        self._pools.add(native)
        return Pool(native, name, one_for_each_stream(named.values()), self._close_pool)

    def open(self, name: str, owner: str, *, timeout: Timeout = None) -> RemotePool:
        """Waits until the worker `owner` has exposed that pool."""
        return RemotePool(self._start_open(name, owner, timeout).finish(), self, name)

    def iopen(self, name: str, owner: str, *, timeout: Timeout = None) -> Future[RemotePool]:
        """As `open`, without waiting."""
        transfer = self._start_open(name, owner, timeout)
        return future_of(transfer, self, lambda native: RemotePool(native, self, name))

    def _start_open(self, name: str, owner: str, timeout: Timeout) -> _core.Transfer:
        return _core.open(self._native, text(name, "name"), text(owner, "owner"), seconds(timeout))

    def _close_pool(self, pool: _core.Pool) -> None:
        pool.close()
        self._pools.discard(pool)

    def _stop_sharing(self) -> None:
        for pool in list(self._pools):
            self._close_pool(pool)
        self._forget(list(self._publications))
