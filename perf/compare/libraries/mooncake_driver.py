"""Mooncake's Transfer Engine, with its TCP transport and no metadata server."""

import importlib
import os
import time
from functools import partial

from .buffers import Array
from .interfaces import OneSided, Paged, Wait
from .rank import Rank

SETTINGS = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # Otherwise each transfer opens a connection.
    "MC_TCP_SLICE_SIZE": str(4 << 20),  # Fewer system calls than with the default of 64 KiB.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # By default, a large batch is refused.
    "MC_LOG_LEVEL": "WARNING",
}
# Its own waits spin, which takes a core from the threads that move the bytes. A stream's wait
# instead yields for this long, and then sleeps between polls.
YIELD_SECONDS = 100e-6
SLEEP_SECONDS = 50e-6


class Driver(OneSided, Paged):
    # Streams are faster as writes. For blocks, reads are at least as fast.
    writes = True
    writes_blocks = False

    def __init__(self, rank: Rank, array: Array) -> None:
        os.environ.update(SETTINGS)
        self._engine = engine = importlib.import_module("mooncake.engine").TransferEngine()
        self._ours, self._size = array.ctypes.data, rank.plan.size
        _require(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0, "initialize")
        _require(engine.register_memory(self._ours, array.nbytes) == 0, "register memory")
        port, self._theirs = rank.exchange((engine.get_rpc_port(), self._ours))
        self._peer = f"127.0.0.1:{port}"

    def start_transfer(self, slot: int) -> Wait:
        offset = slot * self._size
        batch = self._engine.transfer_submit_write(
            self._peer, self._ours + offset, self._theirs + offset, self._size
        )
        _require(batch != 0, "start a write")
        return partial(self._wait, batch)

    def move_blocks(self, sources: Array, targets: Array) -> None:
        status = self._engine.batch_transfer_sync_read(
            self._peer,
            (self._ours + targets * self._size).tolist(),
            (self._theirs + sources * self._size).tolist(),
            [self._size] * len(sources),
        )
        _require(status == 0, "read a batch")

    def _wait(self, batch: int) -> None:
        sleep_from = time.perf_counter() + YIELD_SECONDS
        while (status := self._engine.transfer_check_status(batch)) == 0:
            if time.perf_counter() < sleep_from:
                os.sched_yield()
            else:
                time.sleep(SLEEP_SECONDS)
        _require(status == 1, "complete a write")


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise ConnectionError(f"Mooncake failed to {action}")
