"""Tensorferry, with its defaults except that it is held to TCP."""

import tensorferry as ferry

from .buffers import Array
from .interfaces import Blocking, Paged, TwoSided, Wait
from .rank import Rank


class Driver(TwoSided, Blocking, Paged):
    writes_blocks = False

    def __init__(self, rank: Rank, array: Array) -> None:
        if rank.sends:
            self._master = ferry.Master(listen="127.0.0.1:0")
            master = self._master.address
            rank.exchange(master)
        else:
            master = rank.exchange()
        self._worker = ferry.Worker(f"rank/{rank.number}", master, transport="tcp", gpus=[])
        self._session = self._worker.join("compare", wait_for={"rank": 2})
        self._peer = f"rank/{rank.other}"
        self._array = array
        if rank.plan.work != "scatter":
            self._slots = list(array)
        elif rank.sends:
            self._session.expose("pool", array)
        else:
            self._pool = self._session.open("pool", owner=self._peer)

    def start_send(self, slot: int) -> Wait:
        return self._session.isend("x", self._slots[slot], self._peer).wait

    def start_receive(self, slot: int) -> Wait:
        return self._session.irecv("x", self._peer, out=self._slots[slot]).wait

    def send(self) -> None:
        self._session.send("x", self._slots[0], self._peer)

    def receive(self) -> None:
        self._session.recv("x", self._peer, out=self._slots[0])

    def move_blocks(self, sources: Array, targets: Array) -> None:
        self._pool.read(self._array, index=sources, out_index=targets)
