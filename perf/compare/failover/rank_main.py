"""Rank 0 sends tensors to rank 1, which checks every byte.

Rank 0 prints the time at the start and the end of each transfer, and once all have been checked.
"""

import os
import sys
import time

import numpy as np

import tensorferry as ferry

from ..errors import WrongBytes

TIMEOUT = 30


def main(size: int, transfers: int, interfaces: str) -> None:
    worker = ferry.Worker.from_env(
        transport="tcp", data_interface=interfaces, timeout=TIMEOUT, gpus=[]
    )
    session = worker.join("failover", wait_for={"worker": 2})
    sends = os.environ["RANK"] == "0"
    pattern = np.arange(size // 8, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    arrived = np.ones_like(pattern)
    for number in range(transfers):
        pattern += np.uint64(0x0101010101010101)  # Every byte changes.
        if sends:
            session.barrier("ready")
            print(time.monotonic(), flush=True)
            session.send("x", pattern, "worker/1")
            print(time.monotonic(), flush=True)
        else:
            receive = session.irecv("x", "worker/0", out=arrived)
            session.barrier("ready")
            receive.wait()
            if not np.array_equal(arrived, pattern):
                raise WrongBytes(f"wrong bytes arrived in transfer {number}")
    session.barrier("checked")
    print(time.monotonic(), flush=True)
    sys.stdin.read()  # Neither leaves while the other may need it.


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
