"""Runs the built `tensorferry` command as real processes."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMAND = os.environ.get("TENSORFERRY_COMMAND", ROOT / "build/release/bin/tensorferry")
LONG_WAIT = 120


def eventually(condition):
    deadline = time.monotonic() + LONG_WAIT
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def freeze(process):
    """Waits for the stop, since the process's threads run on for a while after the signal."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)


def finish(process):
    stdout, stderr = process.communicate(timeout=LONG_WAIT)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class Commands:
    def __init__(self):
        self.processes = []
        self.reserved = ExitStack()

    def reserve_address(self):
        """Stays bound, so that other tests are not given it. Our servers can still listen on it."""
        held = self.reserved.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return "{}:{}".format(*held.getsockname())

    def start(self, *arguments, env=None, prefix=(), **options):
        clean = {k: v for k, v in os.environ.items() if not k.startswith("TENSORFERRY_")}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [*prefix, COMMAND, *map(str, arguments)]
        self.processes.append(subprocess.Popen(command, env=clean | (env or {}), **options))
        return self.processes[-1]

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))


class Cluster:
    """A master in a process of its own."""

    def __init__(self, commands, listen="127.0.0.1:0", *more, heartbeat_misses=15, **options):
        self.commands = commands
        if listen == "127.0.0.1:0":  # The port must still be there for a master that restarts.
            listen = commands.reserve_address()
        heartbeats = ["--heartbeat-interval=0.2", f"--heartbeat-misses={heartbeat_misses}"]
        self.master = commands.start("master", "--listen", listen, *heartbeats, *more, **options)
        line = self.master.stdout.readline()
        assert line.startswith("listening on "), finish(self.master)
        self.address = line.split()[-1]

    def start(self, command, name, *more, **options):
        return self.commands.start(
            command, "--master", self.address, "--name", name, *more, **options
        )

    def send(self, path, *more, **options):
        return self.start("send", "a/0", path, "--to", "b/0", *more, **options)

    def recv(self, path, *more, **options):
        return self.start("recv", "b/0", path, "--from", "a/0", *more, **options)

    def copy(self, source, destination, *more, **options):
        more = "--json", *more
        ends = self.send(source, *more, **options), self.recv(destination, *more, **options)
        results = [finish(end) for end in ends]
        assert [(r.returncode, r.stderr) for r in results] == [(0, "")] * 2
        return json.loads(results[1].stdout)

    def status(self):
        return json.loads(self.commands.run("status", "--master", self.address, "--json").stdout)


@pytest.fixture
def commands():
    started = Commands()
    yield started
    for process in started.processes:
        with process:
            process.kill()
    started.reserved.close()


@pytest.fixture
def cluster(commands):
    return Cluster(commands)


@pytest.fixture
def small_disk(commands, tmp_path):
    """Options that start a command with a small disk at `tmp_path`, and a file on it to fill."""
    mount = f"mount -t tmpfs -o size=256k none {tmp_path} && echo && exec cat"
    pipe = subprocess.PIPE
    disk = subprocess.Popen(["unshare", "--mount", "sh", "-c", mount], stdin=pipe, stdout=pipe)
    commands.processes.append(disk)
    if not disk.stdout.readline():
        pytest.skip("needs the right to mount a small disk")
    inside = {"prefix": ["nsenter", "--mount", f"--target={disk.pid}"]}
    filler = Path(f"/proc/{disk.pid}/root{tmp_path}/filler")
    return inside, filler
