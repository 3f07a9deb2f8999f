"""Delta weight sync of distilgpt2, from two trainers' float32 rows to readers' bfloat16 columns."""

from functools import partial

from ..baseline_tools import GIB
from ..deltas.cache import DENSE, RATES, model_bytes
from ..deltas.cluster import GIGABIT, SHARED_MEMORY, UNLIMITED
from ..deltas.measurements import applies, extra_memory, fan_out, lap_by_lap, syncs
from ..results import Run
from ..target import Baseline, Measure, Target

SMALL, LARGE = RATES


def speed(run: Run, figure: str) -> Measure:
    """In GiB of the model a second, so that a ratio says how many times as quick."""
    return lambda: model_bytes() / GIB / run.figure(figure)()


def beside_whole(name: str, run: Run, change: str, figure: str, least: float | None) -> Target:
    whole = Baseline("delta=False", speed(run, f"whole {figure}"), least)
    return Target(name, "GiB/s", speed(run, f"{change} {figure}"), [whole])


def bytes_saved(run: Run, rate: str, least: float) -> list[Target]:
    def saving(figure: str) -> float:
        return model_bytes() / run.figure(f"{rate} {figure}")()

    return [
        Target(
            name, "times fewer than the model's", partial(saving, figure), [Baseline(least=least)]
        )
        for name, figure in (
            (f"Bytes at {rate}, received", "received_bytes"),
            (f"Bytes at {rate}, on the wire with headers", "wire_bytes"),
        )
    ]


def on_a_gigabit() -> list[Target]:
    small = lap_by_lap(partial(syncs, GIGABIT, [SMALL]))
    large = lap_by_lap(partial(syncs, GIGABIT, [LARGE], whole=False))
    gloo = lap_by_lap(partial(syncs, GIGABIT, [SMALL], whole=False, gloo=True))
    where = f"at {SMALL} on {GIGABIT}"
    return [
        *bytes_saved(small, SMALL, 150),
        *bytes_saved(large, LARGE, 30),
        beside_whole(f"Sync {where}, publish and fetch", small, SMALL, "sync_s", 8),
        beside_whole(f"Sync {where}, the fetch alone", small, SMALL, "fetch_s", 20),
        beside_whole(f"Sync {where}, the publish alone", small, SMALL, "publish_s", None),
        Target(
            f"Beside Gloo {where}",
            "GiB/s",
            speed(gloo, f"{SMALL} sync_s"),
            [
                Baseline("a gather and a broadcast", speed(gloo, "gloo sync_s"), 10),
                Baseline("the same, crossing the wire once", speed(gloo, "relayed gloo sync_s")),
            ],
        ),
    ]


def without_gain() -> list[Target]:
    cases = [("Every element changes", DENSE, link) for link in (GIGABIT, UNLIMITED, SHARED_MEMORY)]
    cases.append(("A sparse change", SMALL, SHARED_MEMORY))
    found = []
    for what, change, link in cases:
        run = lap_by_lap(partial(syncs, link, [change]))
        found += [
            beside_whole(f"{what} on {link}, publish and fetch", run, change, "sync_s", 0.9),
            beside_whole(f"{what} on {link}, the fetch alone", run, change, "fetch_s", None),
        ]
    return found


def serving() -> list[Target]:
    found = []
    for what, columns in ("half the columns", 2), ("the whole", 1):
        run = lap_by_lap(partial(fan_out, 8, columns))
        name = f"8 readers that serve {what}"
        found += [
            Target(f"{name}, sent by trainers", "deltas", run.figure("sent"), [Baseline(most=2.5)]),
            Target(f"{name}, received by all", "deltas", run.figure("received"), []),
        ]
    return found


def applying(rate: str) -> list[Target]:
    run = lap_by_lap(partial(applies, rate))
    return [
        Target(
            f"Apply at {rate}, its {part}",
            "ms",
            run.figure(part),
            [Baseline("memcpy, one thread", run.figure(f"memcpy beside {part}"), most=most)],
        )
        for part, most in (("writes", 0.5), ("check", None))
    ]


def memory(rate: str) -> list[Target]:
    return [
        Target(
            f"Extra memory at {rate}, {side}",
            "% of the model",
            partial(extra_memory, rate, side),
            [Baseline(most=10)],
        )
        for side in ("trainers", "readers")
    ]


def targets() -> list[Target]:
    return [
        *on_a_gigabit(),
        *without_gain(),
        *serving(),
        *applying(SMALL),
        *applying(LARGE),
        *memory(SMALL),
        *memory(LARGE),
    ]
