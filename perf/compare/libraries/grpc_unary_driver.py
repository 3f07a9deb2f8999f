"""grpcio as it is commonly used: a call for each transfer, whose answer is the raw bytes."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue

from .buffers import Array
from .grpc_driver import connect, grpc, serve
from .interfaces import TwoSided, Wait
from .rank import Rank


class Driver(TwoSided):
    def __init__(self, rank: Rank, array: Array) -> None:
        self._slots = [row.data.cast("B") for row in array]
        if rank.sends:
            self._outboxes: list[Queue[bytes]] = [Queue(1) for _ in self._slots]
            take = grpc.unary_unary_rpc_method_handler(self._answer)
            self._server = serve(rank, {"Take": take}, ThreadPoolExecutor(len(self._slots)))
        else:
            self._channel = connect(rank)
            self._take = self._channel.unary_unary("/Compare/Take")

    def _answer(self, slot: bytes, _context: object) -> bytes:
        return self._outboxes[int(slot)].get()

    def start_send(self, slot: int) -> Wait:
        self._outboxes[slot].put(self._slots[slot].tobytes())
        return lambda: None

    def start_receive(self, slot: int) -> Wait:
        call = self._take.future(b"%d" % slot)

        def land() -> None:
            self._slots[slot][:] = call.result()

        return land
