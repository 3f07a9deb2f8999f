"""`tensorferry dataset` and `tensorferry job`."""

import contextlib
import json
import os
import pty
import signal
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from conftest import COMMAND, Cluster, eventually, finish

PLUGIN = Path(COMMAND).parent / "libscale_plugin.so"


def run(cluster, *arguments, **options):
    return cluster.commands.run(*arguments, "--master", cluster.address, **options)


def ask(cluster, *arguments, **options):
    result = run(cluster, *arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def start_worker(cluster, name, *more):
    worker = cluster.start("worker", name, "--gpus=none", *more)
    assert worker.stdout.readline() == "ready\n"
    return worker


def stored_values(cluster, dataset):
    shards = [task["name"] for task in ask(cluster, "dataset", "show", dataset)["tasks"]]
    return [[t.tolist() for _, t in sorted(safetensors.numpy.load_file(s).items())] for s in shards]


def test_batch_job_from_a_folder_with_history_and_skipped_tasks(cluster, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    np.save(raw / "a.npy", np.arange(3))
    (raw / "b\x1b.NPY").write_bytes(b"not an array")
    (raw / "notes.txt").touch()
    start_worker(cluster, "data/0")
    start_worker(cluster, "idle/0", "--no-tasks")
    created = ask(cluster, "dataset", "create", "raw", "--arg", "batch=2", "raw", cwd=tmp_path)
    assert created["tasks"] == 2
    assert "raw      2      npy batch=2" in run(cluster, "dataset", "list").stdout

    submit = ["job", "submit", "raw", "--output=clean", "--output-dir=out", "--wait"]
    failed = run(cluster, *submit, "--as=strict", cwd=tmp_path)
    assert (failed.returncode, "neither .safetensors nor .npy" in failed.stderr) == (1, True)
    job = ask(cluster, *submit, "--as=lenient", "--skip-failed", cwd=tmp_path)
    assert (job["state"], job["finished"], job["skipped"]) == ("succeeded", 1, 1)
    assert [(w["assigned"], w["finished"], w["failed"]) for w in job["workers"]] == [(4, 1, 3)]
    assert stored_values(cluster, "clean") == [[[0, 1], [2]]]

    text = run(cluster, "job", "status", "lenient").stdout
    assert "[" + "#" * 30 + "] 2 of 2 tasks (1 skipped)" in text
    assert "/job:data/replica:0/task:0  4         1         3" in text
    assert "skipped task 1" in text
    assert "\x1b" not in text
    assert [line.split()[:3] for line in run(cluster, "job", "list").stdout.splitlines()[1:]] == [
        ["strict", "raw", "failed"],
        ["lenient", "raw", "succeeded"],
    ]
    assert "had ended already" in run(cluster, "job", "cancel", "lenient").stdout
    ask(cluster, "dataset", "delete", "raw")
    assert [each["name"] for each in ask(cluster, "dataset", "list")["datasets"]] == ["clean"]


def test_waiting_draws_a_bar_says_what_is_missing_and_ends_at_a_cancel(cluster):
    ask(cluster, "dataset", "create", "d", "--range=10", "--task-size=4", "--source=absent")
    terminal, slave = pty.openpty()
    arguments = ["job", "submit", "d", "--wait", "--master", cluster.address]
    waiting = cluster.commands.start(*arguments, stderr=slave)
    os.close(slave)
    name = waiting.stdout.readline().split()[1]
    shown = b""
    while b'has the source "absent"' not in shown:
        shown += os.read(terminal, 4096)
    assert b"0 of 3 tasks" in shown
    ask(cluster, "job", "cancel", name)
    assert finish(waiting).returncode == 1
    os.close(terminal)


def test_arguments_are_text_unless_they_are_json(cluster):
    given = ["a=007", "b=1.5", "c=True", 'd="3"', "e=[1, 2]", "f=x=y", "g=", "h=" + "9" * 20]
    ask(cluster, "dataset", "create", "d", "x", "--source=s", *(f"--arg={a}" for a in given))
    assert list(ask(cluster, "dataset", "show", "d")["args"].values()) == (
        ["007", 1.5, True, "3", [1, 2], "x=y", "", "9" * 20]
    )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("dataset create d", 1, "no tasks"),
        ("dataset create d .", 1, "has no .safetensors or .npy file"),
        ("dataset create d --range=5", 2, "--task-size"),
        ("dataset create d --range=99999999999 --task-size=1 --source=s", 1, "the limit is"),
        ("dataset create d x --arg=batch", 2, "NAME=VALUE"),
        ("dataset show d", 1, 'no dataset "d"'),
        ("job submit d --output=o", 2, "--output-dir"),
        ("job submit d --epochs=0", 2, "--epochs"),
        ("job status j", 1, 'no job "j"'),
    ],
)
def test_mistakes_name_their_cause(cluster, tmp_path, arguments, status, cause):
    result = run(cluster, *arguments.split(), cwd=tmp_path)
    assert (result.returncode, cause in result.stderr) == (status, True), result.stderr


def test_plugin_job_outlives_a_draining_worker_and_killed_masters(commands, tmp_path):
    state = "--state-dir", tmp_path / "state"
    cluster = Cluster(commands, "127.0.0.1:0", *state)
    leaving = start_worker(cluster, "data/0", "--plugins", PLUGIN)
    ask(cluster, "dataset", "create", "d", "--range=4000", "--task-size=2", "--source=count")
    ask(cluster, "job", "submit", "d", "--as=j", "--output=o", "--output-dir", tmp_path / "out")
    eventually(lambda: ask(cluster, "job", "status", "j")["finished"])
    leaving.send_signal(signal.SIGTERM)
    assert finish(leaving).returncode == 0
    start_worker(cluster, "data/1", "--plugins", PLUGIN)
    for _ in range(2):
        finished = ask(cluster, "job", "status", "j")["finished"]
        eventually(lambda c=cluster, n=finished: ask(c, "job", "status", "j")["finished"] > n + 5)
        cluster.master.kill()
        cluster.master.wait()
        cluster = Cluster(commands, cluster.address, *state)
        assert ask(cluster, "job", "status", "j")["finished"] > finished
    job = ask(cluster, "job", "status", "j", "--wait")
    assert (job["elements"], [worker["failed"] for worker in job["workers"]]) == (4000, [0, 0])
    cluster.master.kill()
    cluster.master.wait()
    cluster = Cluster(commands, cluster.address, *state)
    assert stored_values(cluster, "o") == [[n, n + 1] for n in range(0, 4000, 2)]


@pytest.fixture
def stored(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "master.sqlite")) as database:
        database.executescript((Path(__file__).parent / "state_v1_jobs.sql").read_text())
        yield database


def test_jobs_of_schema_version_1_open(commands, stored, tmp_path):
    cluster = Cluster(commands, "127.0.0.1:0", "--state-dir", tmp_path)
    assert ask(cluster, "dataset", "show", "numbers")["tasks"][-1]["start"] == 8
    jobs = [(j["name"], j["state"], j["finished"]) for j in ask(cluster, "job", "list")["jobs"]]
    assert jobs == [("skipping", "succeeded", 0), ("halfway", "running", 1)]
    assert "No such file" in ask(cluster, "job", "status", "skipping")["skipped_tasks"][0]["error"]


@pytest.mark.parametrize("kind", [3, 4, 5])
def test_lost_rows_are_noticed(commands, stored, tmp_path, kind):
    stored.executescript(f"DELETE FROM records WHERE kind = {kind}")
    result = commands.run("master", "--listen=127.0.0.1:0", "--state-dir", tmp_path)
    assert (result.returncode, "is damaged" in result.stderr) == (1, True)


def test_jobs_wait_while_the_masters_disk_is_full(commands, tmp_path, small_disk):
    inside, filler = small_disk
    cluster = Cluster(commands, "127.0.0.1:0", "--state-dir", tmp_path, **inside)
    # Its output's list of tasks makes the journal grow.
    ask(cluster, "dataset", "create", "d", "--range=400", "--task-size=1", "--source=count")
    ask(cluster, "job", "submit", "d", "--as=j", "--output=o", "--output-dir", tmp_path / "out")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(1 << 20))
    long = ["dataset", "create", "long", "--range=9000", "--task-size=1", "--source=count"]
    assert "the disk is full" in run(cluster, *long).stderr
    start_worker(cluster, "data/0", "--plugins", PLUGIN)
    eventually(lambda: "disk is full" in str(ask(cluster, "job", "status", "j")["waiting_for"]))
    assert [each["name"] for each in ask(cluster, "dataset", "list")["datasets"]] == ["d"]
    filler.unlink()
    assert ask(cluster, "job", "status", "j", "--wait")["finished"] == 400
    assert stored_values(cluster, "o") == [[n] for n in range(400)]
