"""The root's or a receiver's process. Times are on the clock that all processes share."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import tensorferry as ferry

from ..errors import WrongBytes
from ..processes import answer_calls
from ..results import Figures

TIMEOUT = 120
ROOT = "rank/0"
CHUNK = 1 << 18  # In elements. Filling and checking by chunks needs no second tensor.


class Rank:
    def __init__(self, session: ferry.Session, number: int, size: int) -> None:
        self._session = session
        self._number = number
        self._tensor = torch.zeros(size // 4, dtype=torch.int32)

    def join_gloo(self, store: str, ranks: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = f"port{self._number}"
        timeout = timedelta(seconds=TIMEOUT)
        dist.init_process_group("gloo", Path(store).as_uri(), timeout, ranks, self._number)
        self._session.barrier("joined", count=ranks)

    def fill(self, seed: int) -> None:
        for place, chunk in enumerate(self._tensor.view(-1, CHUNK)):
            chunk.copy_(pattern(place, seed))

    def check(self, seed: int) -> None:
        for place, chunk in enumerate(self._tensor.view(-1, CHUNK)):
            if not torch.equal(chunk, pattern(place, seed)):
                raise WrongBytes(f"chunk {place} of rank {self._number}")

    def move(self, how: str) -> Figures:
        start = time.monotonic()
        if how == "gloo":
            dist.broadcast(self._tensor, 0)
        elif self._number > 0:
            self._session.recv("x", ROOT, out=self._tensor)
        elif how == "one":
            self._session.send("x", self._tensor, to="rank/1")
        else:
            self._session.broadcast("x", self._tensor)
        return {"start": start, "end": time.monotonic()}


def pattern(place: int, seed: int) -> torch.Tensor:
    first = place * CHUNK + seed
    return torch.arange(first, first + CHUNK, dtype=torch.int32)


def main(number: int, size: int, master: str) -> None:
    torch.set_num_threads(1)
    name = f"rank/{number}"
    with ferry.Worker(name, master, transport="tcp", gpus=[], timeout=TIMEOUT) as worker:
        answer_calls(Rank(worker.join("broadcast"), number, size))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
