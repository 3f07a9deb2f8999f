"""Transfers from mapped memory, beside memcpy."""

from functools import partial

from ..results import Run, Scenario, result_of
from ..target import Baseline, Target

ON_ONE_CORE = ["taskset", "--cpu-list", "0", "scenarios", "mapped", "empty"]


def beside_memcpy(name: str, run: Run, least: float | None) -> Target:
    memcpy = Baseline("memcpy", run.figure("contiguous_gib_per_s"), least)
    return Target(name, "GiB/s", run.figure("gib_per_s"), [memcpy])


def targets() -> list[Target]:
    on_one_core = Run(partial(result_of, ON_ONE_CORE, 60))
    return [
        beside_memcpy("64 MiB from worker.empty", Scenario("mapped", "empty"), 1.3),
        beside_memcpy("64 MiB from worker.empty, both on one core", on_one_core, None),
        beside_memcpy("64 MiB from a snapshot", Scenario("mapped", "snapshot"), 1.3),
        Scenario("scatter-mapped").share("Scattered blocks from worker.empty", 0.8),
    ]
