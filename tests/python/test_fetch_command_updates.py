"""The command's `fetch` follows what a program publishes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import eventually
from safetensors.numpy import load_file, save_file
from sparse_changes import BLOCK, noise, same_bytes

import tensorferry as ferry


@pytest.fixture
def start_fetch(master, programs):
    def start(path):
        flags = "--master", master.address, "--session=test", "--json"
        return programs.launch(sys.executable, "-m", "tensorferry", "fetch", "m", path, *flags)

    return start


def holds(path, model):
    stored = load_file(path)
    return stored.keys() == model.keys() and all(same_bytes(stored[n], model[n]) for n in model)


def has_open(process, path):
    with contextlib.suppress(OSError):  # Descriptors come and go.
        return any(os.readlink(fd) == str(path) for fd in Path(f"/proc/{process.pid}/fd").iterdir())


@pytest.mark.parametrize("copy", [True, False])
def test_folder_is_updated_from_shards_and_ties(join, programs, start_fetch, tmp_path, copy):
    table = noise(np.random.default_rng(0), (1024, 1024), np.float32)
    model = {"wte": table, "lm_head": table}
    save_file(model, stored := tmp_path / "model.safetensors")
    table[700, 5] += 1
    for rank in range(2):
        shard = ferry.Shard(table[512 * rank : 512 * rank + 512], (512 * rank, 0), table.shape)
        join(f"trainer/{rank}").publish("m", dict.fromkeys(model, shard), publishers=2, copy=copy)
    report = json.loads(programs.finish(start_fetch(tmp_path)))
    assert holds(stored, model)
    assert BLOCK <= report["bytes_received"] < 3 * BLOCK


@pytest.mark.parametrize("more", [{}, {"new": np.ones(3)}], ids=["same names", "one more"])
def test_version_may_be_retired_while_the_old_file_is_read(
    pair, programs, start_fetch, tmp_path, more
):
    first = {f"layer {i}": np.full(1 << 20, i + 1, np.uint8) for i in range(64)}
    second = first | {"layer 7": np.zeros(1 << 20, np.uint8)} | more
    save_file(first, path := tmp_path / "m.safetensors")
    pair.a.publish("m", first, version=1, keep=1)
    fetch = start_fetch(path)
    eventually(lambda: has_open(fetch, path) or fetch.poll() is not None)
    fetch.send_signal(signal.SIGSTOP)
    try:
        pair.a.publish("m", second, version=2, keep=1)
    finally:
        fetch.send_signal(signal.SIGCONT)
    report = json.loads(programs.finish(fetch))
    # On a busy host the command may have been quicker than the signal.
    assert holds(path, {1: first, 2: second}[report["version"]])
    assert report["bytes_received"] < 2 << 20


def test_model_beyond_the_memory_is_refused_as_without_an_old_file(pair, start_fetch, tmp_path):
    small = {"w": np.ones(4)}
    save_file(small, path := tmp_path / "m.safetensors")
    pair.a.publish("m", small | {"huge": np.broadcast_to(np.uint8(1), 1 << 41)}, copy=False)
    report = json.loads(start_fetch(path).communicate(timeout=120)[0])
    assert (report["code"], "this host's memory" in report["error"]) == ("RESOURCE_EXHAUSTED", True)
    assert holds(path, small)


def test_publish_command_goes_on_serving_after_a_reader_has_left(master, programs, tmp_path):
    save_file({"w": np.ones(4)}, path := tmp_path / "m.safetensors")
    flags = "--master", master.address, "--session=test", "--readers=1"
    publish = programs.launch(sys.executable, "-m", "tensorferry", "publish", path, *flags)
    with ferry.Worker("fetch/0", master.address) as worker:
        worker.join("test").inspect("m")
    with pytest.raises(subprocess.TimeoutExpired):  # Longer than the master may wait for others.
        publish.wait(4)
    with ferry.Worker("fetch/1", master.address) as worker:
        session = worker.join("test")
        session.fetch(session.fetch("m").meta["files"])
    programs.finish(publish, quiet=False)
