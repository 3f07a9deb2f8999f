"""What Python adds to a transfer, beside C++, NumPy and torch.multiprocessing."""

import sys
from functools import partial

from ..results import Run, bench_figure, result_of
from ..target import Baseline, Target


def program(name: str, *arguments: str) -> Run:
    command = [sys.executable, "-m", f"compare.from_python.{name}", *arguments]
    return Run(partial(result_of, command, 300))


def one_way(library: str, way: str, words: str) -> Target:
    ours = program("pingpong", library.lower().removeprefix("py"), way).figure("us")
    from_cpp = Baseline("from C++", bench_figure("p50_us", "shm", "pingpong", 8), most=2)
    return Target(f"{library}, 8 B one way, {words}", "us", ours, [from_cpp])


def first_receive() -> Target:
    run = program("first_receive")
    copy = Baseline("a copy into a new NumPy array", run.figure("copy"), 0.9)
    return Target("A first receive of 64 MiB", "GiB/s", run.figure("receive"), [copy])


def batches(kind: str, words: str) -> Target:
    run = program("batches", kind)
    queue = Baseline("torch.multiprocessing.Queue", run.figure("queue"), 2)
    alone = Baseline("only making them", run.figure("alone"))
    return Target(f"Batches of {words}", "a second", run.figure("session"), [queue, alone])


def targets() -> list[Target]:
    return [
        one_way("NumPy", "given", "into a destination"),
        one_way("NumPy", "futures", "futures into a destination"),
        one_way("NumPy", "allocating", "allocating"),
        one_way("NumPy", "futures_allocating", "futures that allocate"),
        one_way("PyTorch", "given", "into a destination"),
        one_way("PyTorch", "futures", "futures into a destination"),
        one_way("PyTorch", "allocating", "allocating"),
        one_way("PyTorch", "futures_allocating", "futures that allocate"),
        first_receive(),
        batches("float32", "64x3x224x224 float32 and labels"),
        batches("uint8", "64x3x224x224 uint8 and labels"),
        batches("small", "100 tensors of 4 KiB"),
    ]
