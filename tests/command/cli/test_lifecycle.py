"""State folders, watchdogs and signals."""

import contextlib
import signal
import sqlite3
from pathlib import Path

import pytest
from conftest import Cluster, eventually, finish


def start(commands, folder, listen="127.0.0.1:0", **options):
    return Cluster(commands, listen, "--state-dir", folder, **options)


def sessions(cluster):
    return {session["name"]: session["members"] for session in cluster.status()["sessions"]}


def hold(cluster, name, tmp_path, session):
    """A worker that stays in the session."""
    return cluster.start("recv", name, tmp_path / "x.npy", "--from=nobody/0", "--session", session)


@pytest.fixture
def stored(commands, tmp_path):
    """The file of a master that was killed with one session."""
    cluster = start(commands, tmp_path / "state")
    holder = hold(cluster, "a/0", tmp_path, "kept'; --")
    eventually(lambda: sessions(cluster))
    for process in cluster.master, holder:
        process.kill()
        process.wait()
    return tmp_path / "state/master.sqlite"


def test_session_comes_back_and_loses_a_member_that_does_not(commands, stored):
    assert stored.stat().st_mode & 0o077 == 0
    cluster = start(commands, stored.parent, heartbeat_misses=5)
    assert sessions(cluster) == {"kept'; --": ["/job:a/replica:0/task:0"]}
    eventually(lambda: sessions(cluster) == {"kept'; --": []})


def test_schema_version_1_opens(commands, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "master.sqlite")) as database:
        database.executescript((Path(__file__).parent / "state_v1.sql").read_text())
    assert sessions(start(commands, tmp_path)) == {
        "joined": ["/job:a/replica:0/task:0"],
        "renamed": ["/job:ps/replica:0/task:0"],
    }


def test_second_master_is_refused(commands, stored):
    cluster = start(commands, stored.parent)
    second = commands.run("master", "--listen=127.0.0.1:0", "--state-dir", f"{stored.parent}/.")
    assert (second.returncode, "another master is using" in second.stderr) == (1, True)
    assert list(sessions(cluster)) == ["kept'; --"]


def newer_schema(data):
    return data[:60] + (2).to_bytes(4, "big") + data[64:]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"not a database" * 500, "damaged"),
        (lambda data: data[:4096] + bytes(len(data) - 4096), "damaged"),
        (lambda data: data.replace(b"kept", b"kelp"), "checksum"),
        (newer_schema, "schema version 2"),
    ],
)
def test_damaged_file_is_refused_and_left_alone(commands, stored, damage, cause):
    damaged = damage(stored.read_bytes())
    stored.write_bytes(damaged)
    result = commands.run("master", "--listen=127.0.0.1:0", "--state-dir", stored.parent)
    assert (result.returncode, cause in result.stderr) == (1, True), result
    assert str(stored) in result.stderr
    assert stored.read_bytes() == damaged


def test_state_folder_that_is_a_file(commands, tmp_path):
    (tmp_path / "file").write_text("mine")
    result = commands.run("master", "--listen=127.0.0.1:0", "--state-dir", tmp_path / "file")
    assert (result.returncode, "state folder" in result.stderr) == (1, True)


def test_full_disk_refuses_changes_and_loses_nothing(commands, tmp_path, small_disk):
    inside, filler = small_disk
    cluster = start(commands, tmp_path, **inside)
    hold(cluster, "a/0", tmp_path, "kept")
    eventually(lambda: sessions(cluster))
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(1 << 20))
    made = {"kept"}
    for task in range(1, 30):  # Until the file has to grow.
        name = f"{task:x>1000}"
        holder = hold(cluster, f"a/{task}", tmp_path, name)
        eventually(lambda h=holder, n=name: h.poll() is not None or n in sessions(cluster))
        if holder.poll() is not None:
            break
        made.add(name)
    assert "the disk is full" in finish(holder).stderr
    assert set(sessions(cluster)) == made

    cluster.master.kill()
    cluster.master.wait()
    cluster = start(commands, tmp_path, cluster.address, **inside)
    assert set(sessions(cluster)) == made
    filler.unlink()
    hold(cluster, "b/0", tmp_path, name)
    eventually(lambda: set(sessions(cluster)) == made | {name})


def test_watchdogs_end_a_worker_and_then_its_master(commands):
    cluster = Cluster(commands, "127.0.0.1:0", "--idle-watchdog=5")
    worker = cluster.start("worker", "a/0", "--watchdog=1")
    assert worker.stdout.readline() == "ready\n"
    cluster.master.send_signal(signal.SIGSTOP)
    results = [finish(worker)]
    cluster.master.send_signal(signal.SIGCONT)
    results.append(finish(cluster.master))
    assert [(r.returncode, "watchdog" in r.stderr) for r in results] == [(1, True)] * 2


def test_sigterm_makes_a_lame_duck_and_a_second_ends_it(cluster):
    worker = cluster.start("worker", "a/0", "--shutdown-mode=wait-for-coordinator")
    assert worker.stdout.readline() == "ready\n"
    worker.terminate()
    eventually(lambda: cluster.status()["workers"][0]["lame_duck"])
    assert worker.poll() is None
    worker.terminate()
    assert finish(worker).returncode == -signal.SIGTERM
