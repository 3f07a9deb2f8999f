"""The program that each of a measurement's two processes runs."""

import importlib
import json
import math
import os
import signal
import sys
from typing import NoReturn

from ..errors import Unavailable, WrongBytes
from .plan import WRONG_BYTES_STATUS, Plan
from .rank import Rank


def run(rank: Rank) -> None:
    from . import buffers, workloads  # Here, so that a missing NumPy is reported like any library.

    plan = rank.plan
    driver_class = importlib.import_module(f"{__package__}.{plan.library}_driver").Driver
    rows = workloads.POOL_BLOCKS if plan.work == "scatter" else plan.window
    memory = buffers.Buffers(rows, plan.size)
    driver = driver_class(rank, memory.array)
    figure = workloads.run(rank, driver, memory)
    if figure is not None:
        plan.figure_file.write_text(repr(figure))
    rank.exchange()
    leave(0)


def leave(status: int, reason: str = "") -> NoReturn:
    """Skips the libraries' teardown, which can wait for a peer that has gone."""
    print("\n" + " ".join(reason.split()), file=sys.stderr, flush=True)
    os._exit(status)


def main(plan_json: str, number: str, line: str) -> None:
    plan = Plan(**json.loads(plan_json))
    signal.alarm(math.ceil(plan.time_limit) + 5)  # Bounds every wait, even if the parent is killed.
    try:
        run(Rank(plan, int(number), int(line)))
    except WrongBytes as error:
        leave(WRONG_BYTES_STATUS, str(error))
    except Unavailable as error:
        leave(1, str(error))
    except Exception as error:
        leave(1, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
