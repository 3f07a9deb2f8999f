"""`master`, `worker`, `status`, and what all commands share."""

import json
import signal

import numpy as np
import pytest
from conftest import Cluster, eventually, finish, freeze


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
        ("bench --op jump", "send, pingpong, read, write, kv or weights"),
        ("bench --sizes 1M..1K", "must go up"),
        ("bench --pattern ring", "fan-in or all-to-all"),
        ("bench --fail-below 80", "such as 0.8 or 80%"),
        ("bench --block-size 100", "multiple of 8"),
        ("bench --timeout nan", "not a time"),
    ],
)
def test_wrong_usage(commands, arguments, cause):
    result = commands.run(*arguments.split())
    assert result.returncode == 2
    assert cause in result.stderr


def test_master_names_the_port_that_it_was_given(commands):
    words, address = (
        commands.start("master", "--listen=127.0.0.1:0").stdout.readline().rsplit(" ", 1)
    )
    assert words == "listening on"
    assert commands.run("status", "--master", address.strip()).returncode == 0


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
    freeze(sender)

    text = commands.run("status", "--master", cluster.address).stdout
    assert '"a\\x1b[2Jb"  version 2' in text
    assert "/job:b/replica:0/task:0 -> /job:a/replica:0/task:0  tcp on lo, in clear  (shm: " in text
    assert text.count("not answering") == 1
    receiver.kill()
    (tmp_path / "in.npy").unlink()


def test_flag_beats_its_variable_and_other_commands_variables_are_ignored(cluster):
    variables = {"TENSORFERRY_NAME": "variable/0", "TENSORFERRY_SIZES": "nonsense"}
    worker = cluster.start("worker", "flag/0", "--json", env=variables)
    assert json.loads(worker.stdout.readline())["name"] == "/job:flag/replica:0/task:0"


@pytest.mark.parametrize(
    ("subcommand", "own", "common"),
    [("job submit", "JOB_WORKERS", "WORKERS"), ("fetch", "MODEL_VERSION", "VERSION")],
)
def test_flags_with_common_names_have_variables_of_their_own(commands, subcommand, own, common):
    usage = commands.run(*subcommand.split(), "--help").stdout
    assert f"TENSORFERRY_{own}" in usage
    assert f"TENSORFERRY_{common}" not in usage
