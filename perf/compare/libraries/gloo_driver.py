"""torch.distributed's Gloo, which has no setting for point-to-point transfers."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from .buffers import Array
from .interfaces import Blocking, TwoSided, Wait
from .rank import Rank


class Driver(TwoSided, Blocking):
    def __init__(self, rank: Rank, array: Array) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = Path(rank.plan.folder, "gloo-store").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=rank.number, world_size=2)
        self._peer = rank.other
        self._slots = [torch.from_numpy(row) for row in array]

    def start_send(self, slot: int) -> Wait:
        work = dist.isend(self._slots[slot], self._peer)
        assert work is not None
        return work.wait

    def start_receive(self, slot: int) -> Wait:
        work = dist.irecv(self._slots[slot], self._peer)
        assert work is not None
        return work.wait

    def send(self) -> None:
        dist.send(self._slots[0], self._peer)

    def receive(self) -> None:
        dist.recv(self._slots[0], self._peer)
