"""Half the median round trip of 8 bytes, in microseconds, for numpy or torch and one of WAYS."""

import copy
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import tensorferry as ferry

from ..results import Figures
from .pair import FOLLOWER, LEADER, measure

LAPS, TRIPS = 4000, 20


def _blocking(session: ferry.Session, value: Any, out: Any) -> Any:
    for _ in range(TRIPS):
        session.send("ping", value, FOLLOWER)
        got = session.recv("pong", FOLLOWER, out=out)
    return got


def _blocking_echo(session: ferry.Session, out: Any) -> None:
    for _ in range(LAPS * TRIPS):
        session.send("pong", session.recv("ping", LEADER, out=out), LEADER)


# These two make the calls of `tensorferry bench`, which posts each receive while a message travels.
def _futures(session: ferry.Session, value: Any, out: Any) -> Any:
    for _ in range(TRIPS):
        ping = session.isend("ping", value, FOLLOWER)
        pong = session.irecv("pong", FOLLOWER, out=out)
        ping.wait()
        got = pong.wait()
    return got


def _futures_echo(session: ferry.Session, out: Any) -> None:
    spare = copy.deepcopy(out)
    ping = session.irecv("ping", LEADER, out=out)
    for _ in range(LAPS * TRIPS):
        pong = session.isend("pong", ping.wait(), LEADER)
        out, spare = spare, out
        ping = session.irecv("ping", LEADER, out=out)
        pong.wait()
    ping.cancel()


# A lap, its echo, and whether the receives are given a destination.
WAYS: dict[str, tuple[Callable[..., Any], Callable[..., None], bool]] = {
    "given": (_blocking, _blocking_echo, True),
    "allocating": (_blocking, _blocking_echo, False),
    "futures": (_futures, _futures_echo, True),
    "futures_allocating": (_futures, _futures_echo, False),
}


def _eight_bytes(library: str, fill: float) -> Any:
    module = importlib.import_module(library)
    return module.full((2,), fill, dtype=module.float32)


def lead(session: ferry.Session, library: str, way: str) -> Figures:
    lap, _, has_out = WAYS[way]
    value, out = _eight_bytes(library, 7), _eight_bytes(library, 0) if has_out else None
    seconds = []
    for _ in range(LAPS):
        start = time.perf_counter()
        got = lap(session, value, out)
        seconds.append(time.perf_counter() - start)
    assert got.tolist() == [7, 7]
    return {"us": statistics.median(seconds) / (2 * TRIPS) * 1e6}


def follow(session: ferry.Session, library: str, way: str) -> None:
    _, echo, has_out = WAYS[way]
    echo(session, _eight_bytes(library, 0) if has_out else None)


if __name__ == "__main__":
    measure(lead, follow, *sys.argv[1:])
