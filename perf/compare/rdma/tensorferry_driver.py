"""Tensorferry, with its defaults except that it is held to RDMA and sends no pings."""

from collections.abc import Callable
from functools import partial

import tensorferry as ferry

from ..libraries.buffers import Array
from .end import End, Index


class Driver:
    def __init__(self, end: End) -> None:
        self._end = end
        self._pools = 0
        if end.owns:
            # Links check their peers at a fraction of the heartbeat timeout.
            self._master = ferry.Master(listen="127.0.0.1:0", heartbeat_interval=3600)
            master = self._master.address
            end.exchange(master)
        else:
            master = end.exchange()
        self._worker = ferry.Worker(f"end/{end.owns:d}", master, transport="rdma", gpus=[])
        self.session = self._worker.join("compare", wait_for={"end": 2})

    def share(self, blocks: Array) -> None:
        self._blocks = blocks
        self._pools += 1
        if self._end.owns:
            self._pool = self.session.expose(f"pool{self._pools}", blocks)
        self._end.exchange()
        if not self._end.owns:
            self._remote = self.session.open(f"pool{self._pools}", owner="end/1")

    def offer(self, sources: Index, leased: bool) -> tuple[str | None, Callable[[], object]]:
        if not leased:
            return None, partial(self.session.recv_message, "read", ferry.ANY)
        lease = self._pool.lease(sources, ttl=3600)
        return lease.ticket, lease.returned.wait

    def read(self, ticket: str | None, sources: Index, targets: Index) -> None:
        if ticket:
            self._remote.read(self._blocks, ticket=ticket, out_index=targets)
        else:
            self._remote.read(self._blocks, index=sources, out_index=targets, notice="read")
