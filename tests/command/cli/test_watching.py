"""`status --watch`, `trace` and `--version`."""

import json
import os
import pty
import re
import signal
import subprocess

import numpy as np
import pytest
from conftest import Cluster, eventually, finish


def ready(cluster, name, **options):
    worker = cluster.start("worker", name, **options)
    assert worker.stdout.readline() == "ready\n", finish(worker)
    return worker


def recording(cluster, path, *more):
    trace = cluster.commands.start("trace", path, "--master", cluster.address, *more)
    assert trace.stdout.readline() == "recording\n", finish(trace)
    return trace


def interrupt(process):
    process.send_signal(signal.SIGINT)
    return finish(process)


def test_version_names_ours_ucxs_and_the_protocols(commands):
    version = commands.run("--version").stdout
    pattern = r"tensorferry \d+\.\d+\.\d+\nUCX (\S+)\nlink protocol \d+\ncontrol protocol \d+\n"
    ucx = re.fullmatch(pattern, version)[1]
    assert ucx.startswith(os.environ.get("TENSORFERRY_TEST_UCX", "1."))


def test_watch_follows_a_wait_and_outlasts_the_master(commands, cluster, tmp_path):
    flags = "--watch", "--interval=0.02", "--timeout=0.5", "--json"
    watch = commands.start("status", "--master", cluster.address, *flags)

    def until(condition):
        return eventually(lambda: condition(shown := json.loads(watch.stdout.readline())) and shown)

    until(lambda shown: shown.get("waiting") == 0)
    receiver = cluster.recv(tmp_path / "out.npy")
    (wait,) = until(lambda shown: shown.get("waits"))["waits"]
    assert (wait["worker"], wait["session"]) == ("/job:b/replica:0/task:0", "files")
    assert "/job:a/replica:0/task:0 has not joined" in wait["cause"]
    receiver.kill()
    cluster.master.kill()
    assert until(lambda shown: "error" in shown)["code"] == "DEADLINE_EXCEEDED"
    Cluster(commands, cluster.address)
    until(lambda shown: shown.get("sessions") == [])
    assert interrupt(watch).returncode == 0


def test_watch_redraws_a_terminal_that_names_cannot_steer(commands, cluster, tmp_path):
    cluster.recv(tmp_path / "out.npy", "--session", "a\x1b]0;b\x07")
    screen, terminal = pty.openpty()
    flags = "--watch", "--interval=0.02"
    commands.start("status", "--master", cluster.address, *flags, stdout=terminal)
    shown = bytearray()
    eventually(lambda: shown.extend(os.read(screen, 1 << 16)) or shown.count(b"not joined") > 1)
    os.close(screen)
    os.close(terminal)
    assert b'in "a\\x1b]0;b\\x07"  receive' in shown
    assert b"\x1b" not in shown.replace(b"\x1b[H\x1b[2J", b"")
    assert shown.count(b"\x1b[2J") > 1


def test_watch_ends_when_its_reader_does(commands, cluster):
    watch = commands.start("status", "--master", cluster.address, "--watch", "--interval=0.02")
    watch.stdout.readline()
    watch.stdout.close()
    assert watch.wait(60) != 0


def test_trace_lines_up_a_host_whose_clock_is_a_day_ahead(cluster, tmp_path):
    ahead = ["unshare", "--time", "--monotonic=86400", "--kill-child"]
    if subprocess.run([*ahead, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to make a time namespace")
    np.save(tmp_path / "in.npy", np.zeros(1 << 20))
    trace = recording(cluster, tmp_path / "trace.json", "--seconds=inf")
    ends = cluster.recv(tmp_path / "out.npy", prefix=ahead), cluster.send(tmp_path / "in.npy")
    assert [finish(end).returncode for end in ends] == [0, 0]
    result = interrupt(trace)
    assert (result.returncode, result.stderr) == (0, "")

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    large = [event for event in events if event["args"].get("bytes", 0) >= 1 << 20]
    sent, received = (
        max(e["ts"] + e["dur"] for e in large if e["cat"] == end) for end in ("send", "receive")
    )
    assert abs(sent - received) < 5e6


def test_trace_names_a_worker_that_died_and_is_written_all_the_same(cluster, tmp_path):
    doomed, _ = ready(cluster, "w/0"), ready(cluster, "w/1")
    trace = recording(cluster, tmp_path / "trace.json", "--seconds=inf")
    doomed.kill()
    doomed.wait()
    result = interrupt(trace)
    assert result.returncode == 0
    assert re.findall(r"may lack spans of (\S+):", result.stderr) == ["/job:w/replica:0/task:0"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "process_name" for event in events) == 3


def test_trace_ends_by_itself_and_fails_early(commands, cluster, tmp_path):
    def trace(path, *more):
        return commands.run("trace", path, "--master", cluster.address, "--json", *more)

    path = tmp_path / "trace.json"
    assert json.loads(trace(path, "--seconds=0.05").stdout)["servers"] == ["master"]
    written = path.read_bytes()
    unwritable = trace(path / "below a file", "--seconds=inf")
    assert (unwritable.returncode, "trace.json" in unwritable.stderr) == (1, True)
    cluster.master.kill()
    assert "is it running?" in trace(path, "--timeout=0.2").stderr
    assert path.read_bytes() == written
