"""Measures Tensorferry from Python beside its C++ figures and torch.distributed's Gloo.

Run it through `scripts/compare --python`, which gives it a network of its own.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from compare_ucx import MIB, Target, bench, run_targets, running

Transfer = Callable[[], object]
SECONDS = 2.0
STAMP_EVERY = 16 << 10


def connect(library: str, rank: int, tensor: object) -> tuple[Transfer, Transfer]:
    """A blocking send of `tensor` to the other rank, and a blocking receive into it."""
    if library == "gloo":
        import torch
        import torch.distributed as dist

        assert isinstance(tensor, torch.Tensor)
        dist.init_process_group("gloo")
        return partial(dist.send, tensor, 1 - rank), partial(dist.recv, tensor, 1 - rank)

    import tensorferry as ferry

    session = ferry.Worker.from_env(transport="tcp").join("bench", wait_for={"worker": 2})
    peer = f"worker/{1 - rank}"
    return partial(session.send, "x", tensor, peer), partial(session.recv, "x", peer, out=tensor)


def run_rank(library: str, op: str, size: int) -> None:
    """Rank 0 stamps each message with its number, and the last one with 0. It prints the figure."""
    import numpy as np
    import torch

    torch.set_num_threads(1)
    rank = int(os.environ["RANK"])
    array = np.ones(size // 8, np.int64)  # NumPy asks for huge pages, as `tensorferry bench` does.
    stamps = array[:: STAMP_EVERY // 8]
    send, receive = connect(library, rank, torch.from_numpy(array))
    samples: list[float] = []
    number, end = 1, 0.0
    while number:
        if rank == 1:
            receive()
            if op == "pingpong":
                send()
                number = int(stamps[0])
                continue
            number = number + 1 if stamps[0] else 0
            if not (stamps == number).all():
                raise RuntimeError("wrong bytes arrived")
            continue
        end = end or time.perf_counter() + 1.2 * SECONDS
        number = number + 1 if time.perf_counter() < end or len(samples) < 10 else 0
        stamps[:] = number
        start = time.perf_counter()
        send()
        if op == "pingpong":
            receive()
        samples.append(time.perf_counter() - start)
        if stamps[0] != number:
            raise RuntimeError("wrong bytes came back")
    if rank == 0:
        warm = samples[len(samples) // 6 :]
        gib_per_s = size / (1 << 30) / statistics.mean(warm)
        print(json.dumps(statistics.median(warm) / 2 * 1e6 if op == "pingpong" else gib_per_s))


def measure(library: str, op: str, size: int) -> float:
    env = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, __file__, "--rank", library, op, str(size)]
    with ExitStack() as stack:
        ranks = [stack.enter_context(running(command, env | {"RANK": str(i)})) for i in range(2)]
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
        if any(rank.returncode for rank in ranks):
            raise subprocess.SubprocessError(f"a rank of {library} failed")
    return float(outputs[0].splitlines()[-1])


def targets(tensorferry: str) -> list[Target]:
    large = partial(measure, "tensorferry", "send", 64 * MIB)
    in_cpp = partial(
        bench, tensorferry, "gib_per_s", "tcp", "send", 64 * MIB, f"--seconds={SECONDS}"
    )
    return [
        Target("Python, TCP, 64 MiB / C++", "GiB/s", large, in_cpp, 0.95, at_least=True),
        Target(
            "Python, TCP, 64 MiB / Gloo",
            "GiB/s",
            large,
            partial(measure, "gloo", "send", 64 * MIB),
            1.5,
            at_least=True,
        ),
        Target(
            "Python, TCP, 8 B one way / Gloo",
            "us",
            partial(measure, "tensorferry", "pingpong", 8),
            partial(measure, "gloo", "pingpong", 8),
            0.25,
            at_least=False,
        ),
    ]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        sys.exit(run_targets(targets))
