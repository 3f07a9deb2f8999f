"""A long prompt's cache between two vLLM servers over TCP, beside NixlConnector."""

import itertools
import os
from functools import partial
from pathlib import Path

from ..deltas.measurements import lap_by_lap
from ..libraries.nixl_driver import SETTINGS
from ..results import Run, rows_of
from ..target import Baseline, Target

ROOT = Path(__file__).parents[3]
RUN = ROOT / "tests/frameworks/run"
COMMAND = [str(RUN), "python", "-m", "compare.vllm_kv.servers_main"]
HEARTBEAT_TIMEOUT = 5
FIGURES = {
    "hand_over_ms": ("from the allocation of blocks until they are loaded", 0.5),
    "first_token_ms": ("decode's answer of one token", None),
    "in_calls_ms": ("in the connector's calls, on both servers", 1),
    "longest_call_ms": ("the connector's longest call", 1),
}
NIXL = {"NIXL's defaults": {"UCX_TLS": "tcp"}, "NIXL tuned": SETTINGS}
CORES = {"cores apart": ["apart"], "cores shared": []}


def start(settings: dict[str, str], arguments: list[str]) -> Run:
    env = os.environ | {"PYTHONPATH": str(ROOT / "perf")}  # vLLM has its own NIXL.
    return lap_by_lap(partial(rows_of, COMMAND + arguments, 3600, env | settings))


def targets() -> list[Target]:
    made = []
    for cores, nixl in itertools.product(CORES, NIXL):
        run = start(NIXL[nixl], CORES[cores])
        made += [
            Target(
                f"512 MiB of cache, {cores}, {nixl}: {name}",
                "ms",
                run.figure(f"tensorferry {figure}"),
                [Baseline("NixlConnector", run.figure(f"nixl {figure}"), most=most)],
            )
            for figure, (name, most) in FIGURES.items()
        ]
    frozen = start(SETTINGS, ["freeze"]).figure("frozen_s")
    limit = Baseline(most=HEARTBEAT_TIMEOUT + 2)
    return [*made, Target("Decode's refusal, with prefill frozen", "s", frozen, [limit])]
