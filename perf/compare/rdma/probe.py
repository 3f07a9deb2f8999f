"""The counters and settings of perf/probes/verbs_probe.cc, which is preloaded."""

import ctypes

COUNTERS = (
    "messages",
    "message_bytes",
    "gets",
    "direct_bytes",
    "keys",
    "registrations",
    "empty_polls",
)
_process = ctypes.CDLL(None)


def _variable(name: str) -> ctypes.c_uint64:
    return ctypes.c_uint64.in_dll(_process, f"probe_{name}")


def counts() -> dict[str, int]:
    return {name: _variable(name).value for name in COUNTERS}


def watch(source: int, destination: int, size: int) -> None:
    """Only bytes that a get moves between these two ranges are direct."""
    for name, start in ("source", source), ("destination", destination):
        (ctypes.c_uint64 * 2).in_dll(_process, f"probe_{name}")[:] = [start, size]


def delay_each_way(seconds: float) -> None:
    _variable("one_way_ns").value = round(seconds * 1e9)


def sleep_when_idle(seconds: float) -> None:
    _variable("idle_sleep_ns").value = round(seconds * 1e9)


def count_instructions(on: bool) -> None:
    """Those of the whole guest, if it has the instruction counter."""
    _process.probe_count_instructions(on)
