"""NIXL, through the UCX that its wheel carries."""

import importlib
import os
from functools import partial
from typing import Any

import numpy as np

from .buffers import Array
from .interfaces import OneSided, Paged, Wait
from .rank import Rank

SETTINGS = {
    "UCX_TLS": "tcp",
    # Tensorferry sets these for itself. With UCX's 8 KiB, large reads are several times slower.
    "UCX_TCP_TX_SEG_SIZE": "1M",
    "UCX_TCP_RX_SEG_SIZE": "1M",
}


class Driver(OneSided, Paged):
    # Each is the faster direction for its work.
    writes = False
    writes_blocks = True

    def __init__(self, rank: Rank, array: Array) -> None:
        os.environ.update(SETTINGS)
        nixl = importlib.import_module("nixl_cu12")
        scatter = rank.plan.work == "scatter"
        initiates = rank.sends == (self.writes_blocks if scatter else self.writes)
        # The initiator makes progress as it polls, and a progress thread would contend with it.
        config = nixl.nixl_agent_config(enable_prog_thread=not initiates)
        self._agent = agent = nixl.nixl_agent(f"rank{rank.number}", config)
        agent.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")
        metadata, address = rank.exchange((agent.get_agent_metadata(), array.ctypes.data))
        peer = agent.add_remote_agent(metadata)
        if not initiates:
            return
        # Every row is described once, so that a request names rows by index.
        self._ours = agent.prep_xfer_dlist("", rows_at(array.ctypes.data, array), "DRAM")
        self._theirs = agent.prep_xfer_dlist(peer, rows_at(address, array), "DRAM")
        if not scatter:
            self._requests = [
                agent.make_prepped_xfer("READ", self._ours, [slot], self._theirs, [slot])
                for slot in range(len(array))
            ]

    def start_transfer(self, slot: int) -> Wait:
        request = self._requests[slot]
        return partial(wait, self._agent, request, self._agent.transfer(request))

    def move_blocks(self, sources: Array, targets: Array) -> None:
        request = self._agent.make_prepped_xfer(
            "WRITE", self._ours, sources.astype(np.int32), self._theirs, targets.astype(np.int32)
        )
        wait(self._agent, request, self._agent.transfer(request))
        request.release()


def wait(agent: Any, request: Any, state: str) -> None:
    while state == "PROC":
        state = agent.check_xfer_state(request)
    if state != "DONE":
        raise ConnectionError(f"a transfer ended in state {state}")


def rows_at(address: int, like: Array) -> Array:
    """The address, length and device of each row."""
    rows = np.zeros((len(like), 3), np.int64)
    rows[:, 0] = address + np.arange(len(like)) * like.strides[0]
    rows[:, 1] = like.strides[0]
    return rows
