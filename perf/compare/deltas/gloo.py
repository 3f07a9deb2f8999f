"""The usual sync: one trainer gathers the bfloat16 weights, and broadcasts them with Gloo."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import cache
from .weights import ROWS, Part, split

TRAINERS, READERS = (0, 1), (2, 3)
ROOT = TRAINERS[0]


class Gloo:
    """The broadcast crosses the wire once for each reader, or once in all if it is `relayed`."""

    def __init__(self, store: str, interface: str, rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        dist.init_process_group(
            "gloo",
            init_method=Path(store).as_uri(),
            rank=rank,
            world_size=len(TRAINERS + READERS),
            timeout=timedelta(seconds=60),
        )
        self._rank = rank
        self._group: Any = dist.new_group([ROOT, *READERS])
        flat = torch.zeros(cache.elements(), dtype=torch.bfloat16)
        self._bytes, self._wholes = flat.view(torch.uint8), split(flat)
        other_rows = Part(ROWS, 1, len(TRAINERS), torch.bfloat16)
        self._gathered = [other_rows.within(whole) for whole in self._wholes.values()]

    def send(self, rows: Part, relayed: bool) -> None:
        for name, tensor in rows.tensors.items():
            rows.within(self._wholes[name]).copy_(tensor)
        if self._rank != ROOT:
            for piece in self._gathered:
                dist.send(piece, ROOT)
            return
        for piece in self._gathered:
            dist.recv(piece, TRAINERS[1])
        if relayed:
            dist.send(self._bytes, READERS[0])
        else:
            dist.broadcast(self._bytes, ROOT, self._group)

    def receive(self, columns: Part, relayed: bool) -> None:
        if not relayed:
            dist.broadcast(self._bytes, ROOT, self._group)
        elif self._rank == READERS[0]:
            dist.recv(self._bytes, ROOT)
            dist.send(self._bytes, READERS[1])
        else:
            dist.recv(self._bytes, READERS[0])
        columns.fill(self._wholes)
