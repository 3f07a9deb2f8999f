"""A trainer's or reader's process. Each line of input is a call, and each of output its result."""

import sys

import torch

import tensorferry as ferry

from ..processes import answer_calls
from .roles import Reader, Trainer

TIMEOUT = 120


def main(role: str, number: int, parts: int, master: str, transport: str) -> None:
    torch.set_num_threads(1)
    name = f"{role}/{number}"
    with ferry.Worker(name, master, transport=transport, gpus=[], timeout=TIMEOUT) as worker:
        rank = {"trainer": Trainer, "reader": Reader}[role](worker.join("deltas"), number, parts)
        answer_calls(rank)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5])
