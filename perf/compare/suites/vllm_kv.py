"""A long prompt's cache between two vLLM servers over TCP, beside NixlConnector."""

import os
from functools import partial
from pathlib import Path

from ..deltas.measurements import lap_by_lap
from ..libraries.nixl_driver import SETTINGS
from ..results import rows_of
from ..target import Baseline, Target

RUN = Path(__file__).parents[3] / "tests/frameworks/run"
COMMAND = [str(RUN), "python", "-m", "compare.vllm_kv.servers_main", "9"]
HEARTBEAT_TIMEOUT = 5
FIGURES = {
    "hand_over_ms": ("from the allocation of blocks until they are loaded", 0.5),
    "first_token_ms": ("decode's answer of one token", None),
    "in_calls_ms": ("in the connector's calls, on both servers", 1),
    "longest_call_ms": ("the connector's longest call", 1),
}


def targets() -> list[Target]:
    made = []
    for nixl, settings in ("NIXL's defaults", {"UCX_TLS": "tcp"}), ("NIXL tuned", SETTINGS):
        run = lap_by_lap(partial(rows_of, COMMAND, 3600, os.environ | settings))
        made += [
            Target(
                f"512 MiB of cache, {nixl}: {name}",
                "ms",
                run.figure(f"tensorferry {figure}"),
                [Baseline("NixlConnector", run.figure(f"nixl {figure}"), most=most)],
            )
            for figure, (name, most) in FIGURES.items()
        ]
    frozen = run.figure("frozen_s")
    limit = Baseline(most=HEARTBEAT_TIMEOUT + 2)
    return [*made, Target("Decode's refusal, with prefill frozen", "s", frozen, [limit])]
