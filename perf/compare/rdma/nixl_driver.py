"""NIXL as vLLM's connector uses it, through the UCX that its wheel carries."""

import importlib
import os
import time
from collections.abc import Callable

from ..libraries.buffers import Array
from ..libraries.nixl_driver import rows_at, wait
from .end import End, Index

SETTINGS = {
    "UCX_TLS": "rc",
    # Left alone, UCX copies every get on Soft-RoCE, as it would not on a card.
    "UCX_ZCOPY_THRESH": "1k",
}


class Driver:
    def __init__(self, end: End) -> None:
        os.environ.update(SETTINGS)
        nixl = importlib.import_module("nixl_cu12")
        self._end = end
        # Its progress thread would only spin: gets need nothing of the owner.
        config = nixl.nixl_agent_config(enable_prog_thread=False)
        self._agent = nixl.nixl_agent(f"end{end.owns:d}", config)

    def share(self, blocks: Array) -> None:
        agent = self._agent
        agent.register_memory([(blocks.ctypes.data, blocks.nbytes, 0, "")], "DRAM")
        metadata, address = self._end.exchange((agent.get_agent_metadata(), blocks.ctypes.data))
        if not self._end.owns:
            owner = agent.add_remote_agent(metadata)
            self._ours = agent.prep_xfer_dlist("", rows_at(blocks.ctypes.data, blocks), "DRAM")
            self._theirs = agent.prep_xfer_dlist(owner, rows_at(address, blocks), "DRAM")

    def offer(self, sources: Index, leased: bool) -> tuple[str | None, Callable[[], object]]:
        """It has no leases: the notification is what frees the blocks."""
        return None, self._await_notification

    def _await_notification(self) -> None:
        while not self._agent.get_new_notifs():
            time.sleep(0.001)

    def read(self, ticket: str | None, sources: Index, targets: Index) -> None:
        request = self._agent.make_prepped_xfer(
            "READ", self._ours, targets, self._theirs, sources, notif_msg=b"read"
        )
        wait(self._agent, request, self._agent.transfer(request))
        request.release()
