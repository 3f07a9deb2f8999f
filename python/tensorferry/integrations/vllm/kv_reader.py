"""A decode worker's part: it claims, reads and releases what prefill's workers lend."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..._errors import Aborted, Unavailable
from ..._sessions.future import Future, wait
from ..._sessions.remote_pool import RemotePool
from ..._sessions.session import Session
from .._membership import Membership
from .kv_layout import Part, Piece, find_peers, plan_reads
from .kv_lender import POOL
from .kv_messages import Loan, Owners, Read
from .kv_tasks import Task

# Seconds to wait for this worker or an owner to join. The library notices a member that is dead or
# frozen, but would wait for one that is absent.
_JOIN_WAIT = 1
_SOURCES_KEPT = 1000


@dataclass
class _Source:
    """The workers of one prefill server that this one reads from."""

    session: Session
    pools: dict[str, RemotePool]
    pieces: list[Piece] | None = None


class Reader:
    def __init__(
        self,
        membership: Membership,
        parts: Mapping[str, Part],
        stage: int,
        rank: int,
        size: int,
        stream: Any,
    ) -> None:
        self._membership = membership
        self._parts = parts
        self._stage = stage
        self._rank = rank
        self._size = size
        self._stream = stream
        self._sources: dict[Owners, _Source] = {}

    def claim(self, loan: Loan) -> Task[None]:
        return self._tell_owners(loan, RemotePool.iclaim)

    def release(self, loan: Loan) -> Task[None]:
        return self._tell_owners(loan, RemotePool.irelease)

    def read(self, read: Read) -> Task[int]:
        """Ends once nothing writes the blocks any more, and returns the bytes that it read."""

        def start(source: _Source) -> Iterator[Future[Any]]:
            if source.pieces is None:
                source.pieces = plan_reads(
                    self._parts, self._rank, self._size, read.loan.owners, source.pools
                )
            for piece in source.pieces:
                if read.index[piece.group]:
                    yield source.pools[piece.owner].iread(
                        piece.out,
                        ticket=read.loan.ticket,
                        index=read.index[piece.group],
                        out_index=read.out_index[piece.group],
                        slices=piece.slices,
                        release=False,  # Other ranks may still be reading.
                        stream=self._stream,
                    )

        source = yield from self._call(read.loan, start)
        return sum(each.block_bytes * len(read.index[each.group]) for each in source.pieces or ())

    def _tell_owners(
        self, loan: Loan, call: Callable[[RemotePool, str], Future[None]]
    ) -> Task[None]:
        """One decode worker speaks for all to each owner, so leases need not count readers."""
        owners = [
            owner
            for stage in loan.owners
            for rank, owner in enumerate(stage)
            if self._stage == 0 and rank * self._size // len(stage) == self._rank
        ]
        if owners:
            yield from self._call(
                loan, lambda source: (call(source.pools[owner], loan.ticket) for owner in owners)
            )

    def _call(self, loan: Loan, start: Callable[[_Source], Iterator[Future[Any]]]) -> Task[_Source]:
        source = self._sources.get(loan.owners)
        if source and source.session is self._membership.current:
            try:
                yield from _all_of(start(source))
                return source
            except Aborted:  # The handles are stale if either end has joined again.
                pass
        source = yield from self._open(loan.owners)
        yield from _all_of(start(source))
        return source

    def _open(self, owners: Owners) -> Task[_Source]:
        peers = [
            stage[peer]
            for stage in owners
            for peer in find_peers(self._rank, self._size, len(stage))
        ]
        deadline = time.monotonic() + _JOIN_WAIT
        while (session := self._membership.current) is None:
            if time.monotonic() > deadline:
                raise Unavailable("this worker has lost its session; is the master running?")
            yield []
        members = set(session.members())
        timeout = None if members.issuperset(peers) else _JOIN_WAIT
        pools = yield from _all_of(session.iopen(POOL, peer, timeout=timeout) for peer in peers)
        source = _Source(session, dict(zip(peers, pools, strict=True)))
        # The library would wait for an owner that departed long ago, so its handles must go.
        live = [each for each in self._sources.items() if members.issuperset(each[1].pools)]
        self._sources = dict(live[-_SOURCES_KEPT:]) | {owners: source}
        return source


def _all_of(starts: Iterator[Future[Any]]) -> Task[list[Any]]:
    """Even if one fails to start, it ends only once the others have."""
    futures = []
    try:
        for future in starts:
            futures.append(future)
    finally:
        yield futures
        for future in futures:
            future.exception()  # Each failure is then seen, and only the first is reported.
    return wait(futures)
