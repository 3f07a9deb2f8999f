"""Lists of small tensors per second: by a session, and by Gloo's `send_object_list`.

Both ways block, and the receiver allocates, so a list's time includes making and freeing it there.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import tensorferry as ferry

from ..results import Figures
from .pair import FOLLOWER, LEADER, measure

TENSORS, ELEMENTS, LISTS = 10_000, 64, 5


def _join_gloo(store: str, rank: int) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)


def _rate(take: Callable[[], list[torch.Tensor]]) -> float:
    assert [int(each[-1]) for each in take()] == list(range(TENSORS))  # Which also warms up.
    dist.barrier()
    start = time.perf_counter()
    for _ in range(LISTS):
        assert len(take()) == TENSORS
    return LISTS / (time.perf_counter() - start)


def _feed(send: Callable[[], object]) -> None:
    send()
    dist.barrier()
    for _ in range(LISTS):
        send()


def _from_gloo() -> Any:
    received: list[Any] = [None]
    dist.recv_object_list(received, 1)
    return received[0]


def lead(session: ferry.Session, store: str) -> Figures:
    _join_gloo(store, 0)
    figures = {"session": _rate(lambda: session.recv("list", FOLLOWER)), "gloo": _rate(_from_gloo)}
    dist.destroy_process_group()
    return figures


def follow(session: ferry.Session, store: str) -> None:
    _join_gloo(store, 1)
    tensors = [torch.full((ELEMENTS,), float(number)) for number in range(TENSORS)]
    _feed(lambda: session.send("list", tensors, LEADER))
    _feed(lambda: dist.send_object_list([tensors], 0))  # One pickle is faster than one for each.
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(lead, follow, Path(folder, "gloo-store").as_uri())
