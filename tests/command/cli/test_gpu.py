"""The command with the simulated CUDA driver, and with none."""

import contextlib
import ctypes
import json
import os
from pathlib import Path

import pytest
from conftest import COMMAND

DRIVER = Path(COMMAND).parents[1] / "simulated-gpu"
BENCH = ("bench", "--json", "--device=cuda:1", "--sizes=0,13,3M", "--seconds=0.05")


@pytest.fixture
def simulated():
    if not DRIVER.exists():
        pytest.skip("this build has no CUDA support")
    return {"LD_LIBRARY_PATH": f"{DRIVER}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}


@pytest.mark.parametrize(("transport", "path"), [("shm", "cuda_ipc"), ("tcp", "staged")])
def test_bench_on_a_gpu(commands, simulated, transport, path):
    result = commands.run(*BENCH, "--transport", transport, env=simulated)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["results"]
    assert [(r["device"], r["gpu_path"], r["verified"]) for r in rows] == [
        ("cuda:1", path, True)
    ] * 6


def test_bench_that_may_not_stage(commands, simulated):
    result = commands.run(*BENCH, "--transport=tcp", "--no-staging", env=simulated)
    assert result.returncode == 1
    assert "not allowed: the link is over TCP" in result.stderr


def test_missing_device_is_named(commands, simulated):
    hidden = commands.run(*BENCH, env=simulated | {"CUDA_VISIBLE_DEVICES": ""})
    assert (hidden.returncode, "driver finds no device" in hidden.stderr) == (1, True)
    beyond = commands.run("bench", "--device=cuda:7", env=simulated)
    assert (beyond.returncode, "no GPU 7; this process sees 2" in beyond.stderr) == (1, True)


def test_missing_driver_is_named(commands):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("this host has a CUDA driver")
    result = commands.run(*BENCH)
    assert result.returncode == 1
    assert ("no CUDA driver" if DRIVER.exists() else "without the CUDA toolkit") in result.stderr


def test_doctor_tries_gpu_memory(commands, simulated):
    result = commands.run("doctor", env=simulated | {"UCX_TLS": "^ib"})
    assert "GPU memory, same host: cuda_ipc\n" in result.stdout
    assert "GPU memory, to a host like this one: staged (the link is over TCP)" in result.stdout


def test_status_lists_the_gpus(cluster, simulated):
    worker = cluster.start("worker", "a/0", "--gpus=1", env=simulated)
    assert worker.stdout.readline() == "ready\n"
    assert cluster.status()["workers"][0]["devices"] == ["/device:CPU:0", "/device:GPU:1"]


def test_bench_scenarios_with_a_gpu_each(commands, simulated):
    flags = "--device=cuda", "--op=kv,weights", "--sizes=2M", "--seconds=0.05", "--json"
    result = commands.run("bench", *flags, env=simulated)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["results"]
    assert [(r["device"], r["gpu_path"]) for r in rows] == [("cuda", "cuda_ipc")] * 2
