"""Prints each case's speed between two processes and within one, in GiB/s of its source."""

import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import tensorferry as ferry

from ..errors import WrongBytes
from .cases import CASES, Case

LAPS = 7  # The first only warms up.
SENDER, RECEIVER = "rank/0", "rank/1"


def empty(case: Case, dtype: str, side: str) -> torch.Tensor:
    if case.transposed == side:
        return torch.empty(case.shape[::-1], dtype=getattr(torch, dtype)).T
    return torch.empty(case.shape, dtype=getattr(torch, dtype))


def source_of(case: Case) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return empty(case, case.source_dtype, "source").copy_(torch.rand(case.shape, generator=seeded))


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def send_all(master: str) -> None:
    torch.set_num_threads(1)
    with ferry.Worker(SENDER, master, transport="shm", gpus=[], timeout=60) as worker:
        session = worker.join("compare", wait_for={"rank": 2})
        for case in CASES:
            source = source_of(case)
            if case.casts:
                with session.publish(case.destination_dtype, {"w": source}):
                    session.send("ready", torch.zeros(1), RECEIVER)
                    session.recv("done", RECEIVER)
                continue
            session.send("ready", torch.zeros(1), RECEIVER)
            for _ in range(LAPS):
                session.recv("start", RECEIVER)
                session.send("w", source, RECEIVER)
            session.recv("done", RECEIVER)


def measure(session: ferry.Session, case: Case) -> dict[str, float]:
    source = source_of(case)
    out, expected = (empty(case, case.destination_dtype, "destination") for _ in range(2))
    as_integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[out.element_size()]

    def move() -> None:
        if case.casts:
            session.fetch(case.destination_dtype, out={"w": out}, cast=True, delta=False)
        else:
            session.send("start", torch.zeros(1), SENDER)
            session.recv("w", SENDER, out=out)

    session.recv("ready", SENDER)
    ours, pytorch = [], []
    for _ in range(LAPS):
        for tensor in out, expected:
            tensor.view(as_integers).fill_(1)
        pytorch.append(seconds_of(partial(expected.copy_, source)))
        ours.append(seconds_of(move))
        if not torch.equal(out.view(as_integers), expected.view(as_integers)):
            raise WrongBytes(case.name)
    session.send("done", torch.zeros(1), SENDER)
    gib = source.nbytes / (1 << 30)
    return {
        case.name: gib / statistics.median(ours[1:]),
        f"{case.name} in PyTorch": gib / statistics.median(pytorch[1:]),
    }


def main() -> None:
    figures: dict[str, float] = {}
    with ferry.Master("127.0.0.1:0") as master:
        spawn = multiprocessing.get_context("spawn")
        sender = spawn.Process(target=send_all, args=[master.address], daemon=True)
        sender.start()
        torch.set_num_threads(1)
        with ferry.Worker(RECEIVER, master.address, transport="shm", gpus=[], timeout=60) as worker:
            session = worker.join("compare", wait_for={"rank": 2})
            for case in CASES:
                figures |= measure(session, case)
            sender.join(60)
    print(json.dumps({"results": [figures]}))


if __name__ == "__main__":
    main()
