"""`master`, `worker`, `status`, `bench`, and what all commands share."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from conftest import Cluster, eventually, finish


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "subcommand"),
        ("worker --name a/0", "--master"),
        ("worker --master 127.0.0.1:1 --name a", "JOB/TASK"),
        ("worker --master 127.0.0.1:x --name a/0", "port"),
        ("send f --master 127.0.0.1:1 --name a/0 --to /job:b", "no task"),
        ("bench --transport pigeon", "auto, rdma, shm or tcp"),
        ("bench --sizes 8,big", '"big" is not a size'),
        ("bench --op jump", "send, pingpong, read or write"),
        ("bench --timeout nan", "not a time"),
    ],
)
def test_wrong_usage(commands, arguments, cause):
    result = commands.run(*arguments.split())
    assert result.returncode == 2
    assert cause in result.stderr


def test_worker_may_start_before_its_master_and_both_stop_cleanly(commands, cluster):
    cluster.master.terminate()
    assert finish(cluster.master).returncode == 0
    variables = {
        "TENSORFERRY_MASTER": cluster.address,
        "TENSORFERRY_NAME": "early/1",
        "http_proxy": "http://127.0.0.1:1",
    }
    worker = commands.start("worker", env=variables)
    absent = commands.run("status", "--timeout=0.3", env=variables)
    assert (absent.returncode, "is it running" in absent.stderr) == (1, True)

    cluster = Cluster(commands, cluster.address)
    assert worker.stdout.readline() == "ready\n"
    (listed,) = cluster.status()["workers"]
    assert (listed["name"], listed["devices"]) == ("/job:early/replica:0/task:1", ["/device:CPU:0"])
    worker.send_signal(signal.SIGINT)
    assert finish(worker).returncode == 0
    assert cluster.status()["workers"] == []


def test_status_shows_sessions_links_and_a_frozen_worker(commands, tmp_path):
    cluster = Cluster(commands, heartbeat_misses=1000)
    np.lib.format.open_memmap(tmp_path / "in.npy", "w+", "u1", (8 << 30,))  # Sparse.
    session = ["--session", "a\x1b[2Jb", "--transport=tcp"]
    sender, receiver = (
        cluster.send(tmp_path / "in.npy", *session),
        cluster.recv(tmp_path / "out.npy", *session),
    )
    eventually(lambda: len(cluster.status()["links"]) == 2)
    sender.send_signal(signal.SIGSTOP)

    text = commands.run("status", "--master", cluster.address).stdout
    assert '"a\\x1b[2Jb"  version 2' in text
    assert "/job:b/replica:0/task:0 -> /job:a/replica:0/task:0  tcp on lo  (shm: " in text
    assert text.count("not answering") == 1
    receiver.kill()
    (tmp_path / "in.npy").unlink()


def shared_segments():
    return {line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()}


@pytest.mark.parametrize(("asked", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_bench_rows(commands, asked, used):
    before = shared_segments()
    result = commands.run(
        "bench",
        "--sizes=8,1M",
        "--seconds=0.02",
        env={"TENSORFERRY_JSON": "1", "TENSORFERRY_TRANSPORT": asked},
    )
    assert (result.returncode, result.stderr) == (0, "")
    rows = json.loads(result.stdout)["results"]
    assert [(r["op"], r["bytes"]) for r in rows] == [
        (op, n) for op in ("send", "pingpong") for n in (8, 1 << 20)
    ]
    for row in rows:
        assert (row["transport"], row["device"], row["verified"]) == (used, "cpu", True)
        assert bool(row["fallback_reason"]) == (used == "tcp")
        assert row["source"] != row["destination"]
        assert row["gib_per_s"] == pytest.approx(row["messages_per_s"] * row["bytes"] / 2**30)
        assert 0 < row["p50_us"] <= row["p99_us"]
    assert shared_segments() <= before


def test_bench_prints_no_figure_for_a_transport_that_is_not_there(commands):
    result = commands.run(
        "bench", "--transport=rdma", "--op=send", "--sizes=8", "--json", env={"UCX_TLS": "^ib"}
    )
    assert result.returncode == 1
    (row,) = json.loads(result.stdout)["results"]
    assert (row["gib_per_s"], row["transport"], row["verified"]) == (None, None, False)
    assert "cannot use the transport rdma" in row["error"]


def test_bench_goes_on_after_a_dead_pair(commands):
    bench = commands.start("bench", "--op=send", "--sizes=8,16", "--seconds=2")
    children = eventually(Path(f"/proc/{bench.pid}/task/{bench.pid}/children").read_text)
    os.kill(int(children.split()[0]), signal.SIGKILL)
    result = finish(bench)
    assert result.returncode == 1
    _, dead, alive = result.stdout.splitlines()
    assert "killed by signal 9" in dead
    assert alive.endswith("yes")


def test_flag_beats_its_variable_and_other_commands_variables_are_ignored(cluster):
    variables = {"TENSORFERRY_NAME": "variable/0", "TENSORFERRY_SIZES": "nonsense"}
    worker = cluster.start("worker", "flag/0", "--json", env=variables)
    assert json.loads(worker.stdout.readline())["name"] == "/job:flag/replica:0/task:0"
