"""Starts a prefill and a decode server, and prints the figures of some laps.

Usage: servers_main [apart] [freeze]    `apart` gives each server its own half of the cores.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from random_models import make_prompt, save_model
from vllm_servers import Refused, Server, unused_port
from waiting import eventually

from ..results import Figures
from .clocks import CONNECTORS, HAND_OVER, IN_CALLS, LONGEST_CALL, VARIABLE, open_clocks

LAPS = 9
TOKENS = 4096
# A token's cache takes 128 KiB, as that of Llama 3 8B does.
MODEL = {"num_hidden_layers": 16, "num_key_value_heads": 8, "head_dim": 128}
PROMPT = make_prompt(0, TOKENS)


def pin(server: Any, cores: list[int]) -> None:
    """Once it has started, since on a CPU NixlConnector pins every engine to the last core."""
    for thread in Path("/proc").glob("[0-9]*/task/*"):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(int(thread.name)) == server.process.pid:
                os.sched_setaffinity(int(thread.name), cores)


def start_server(folder: Path, role: str, *arguments: str) -> Any:
    shared = {"kv_role": role, "kv_connector_module_path": f"{__package__}.timed_connectors"}
    settings = {"master": "127.0.0.1:7420", "embed_master": role == "kv_producer"}
    ours = {"kv_connector_extra_config": settings | {"transport": "tcp"}}
    connectors = [
        shared | {"kv_connector": "TimedTensorferry"} | ours,
        shared | {"kv_connector": "TimedNixl", "kv_buffer_device": "cpu"},
    ]
    config = {"kv_connector": "MultiConnector", "kv_role": role}
    return Server(
        folder / "model",
        folder / f"{role}.log",
        "--kv-transfer-config="
        + json.dumps(config | {"kv_connector_extra_config": {"connectors": connectors}}),
        f"--max-model-len={TOKENS + 32}",
        f"--kv-cache-memory-bytes={640 << 20}",
        *arguments,
        env={"VLLM_NIXL_SIDE_CHANNEL_PORT": str(unused_port())},
    )


def ask(server: Any, via: str, params: dict[str, Any]) -> Any:
    return server.complete(PROMPT, 1, kv_transfer_params=params, vllm_xargs={"via": via})


def ask_prefill(prefill: Any, via: str) -> Any:
    """From the second time on, the prompt is in prefill's prefix cache."""
    return ask(prefill, via, {"do_remote_decode": True, "do_remote_prefill": False})


def hand_over(prefill: Any, decode: Any, via: str, clocks: Any) -> Figures:
    clocks[:] = 0
    first = ask_prefill(prefill, via)
    start = time.perf_counter()
    second = ask(decode, via, first["kv_transfer_params"])
    answered = time.perf_counter() - start
    assert first["choices"][0]["token_ids"] == second["choices"][0]["token_ids"]
    eventually(lambda: prefill.metric("vllm:kv_cache_usage_perc") == 0)
    own = clocks[CONNECTORS.index(via)]
    assert own[1, HAND_OVER] > 0
    return {
        f"{via} hand_over_ms": 1e3 * own[1, HAND_OVER],
        f"{via} first_token_ms": 1e3 * answered,
        f"{via} in_calls_ms": 1e3 * own[:, IN_CALLS].sum(),
        f"{via} longest_call_ms": 1e3 * own[:, LONGEST_CALL].max(),
    }


def seconds_to_fail(prefill: Any, decode: Any) -> float:
    """Prefill's master is frozen with it, so only decode's own pings can tell."""
    params = ask_prefill(prefill, "tensorferry")["kv_transfer_params"]
    with prefill.frozen(), contextlib.suppress(Refused):
        start = time.perf_counter()
        ask(decode, "tensorferry", params)
        raise AssertionError("decode read from a frozen server")
    return time.perf_counter() - start


def measure(folder: Path) -> list[Figures]:
    os.environ[VARIABLE] = str(folder / "clocks")
    clocks = open_clocks(create=True)
    save_model(folder / "model", **MODEL)
    with (
        start_server(folder, "kv_producer") as prefill,
        start_server(folder, "kv_consumer", "--no-enable-prefix-caching") as decode,
    ):
        prefill.wait_ready()
        decode.wait_ready()
        if "apart" in sys.argv:
            cores = sorted(os.sched_getaffinity(0))
            pin(prefill, cores[::2])
            pin(decode, cores[1::2])
        laps = [
            hand_over(prefill, decode, "tensorferry", clocks)
            | hand_over(prefill, decode, "nixl", clocks)
            for _ in range(2 + LAPS)
        ][2:]  # The first ones connect, and touch the memory.

        def has_recovered() -> Figures | None:
            with contextlib.suppress(Refused):
                return hand_over(prefill, decode, "tensorferry", clocks)
            return None

        for lap in laps if "freeze" in sys.argv else ():
            eventually(has_recovered)
            lap["frozen_s"] = seconds_to_fail(prefill, decode)
    return laps


with tempfile.TemporaryDirectory() as scratch:
    try:
        print(json.dumps({"results": measure(Path(scratch))}))
    except Exception:
        for log in Path(scratch).glob("*.log"):
            print(log.read_text()[-16000:], file=sys.stderr)
        raise
