"""`scripts/test` puts the built package on PYTHONPATH.

The files run side by side on busy cores. A test takes port 0 or `free_port`, or has a network of
its own from `isolated`, and never relies on something happening within a short time.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

import tensorferry as ferry

ODD_NAME = 'a "b" \\ \n\x1b[2J </script> 模型'

keeps_frozen_workers = pytest.mark.parametrize(
    "master_options", [{"heartbeat_misses": 1000}], ids=["patient"]
)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def stop(process, fault=signal.SIGSTOP):
    """Freezes or kills it, and waits, since its threads run on for a while after the signal."""
    process.send_signal(fault)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def assert_times_out(call, words):
    """`call(timeout=)` must time out and say why. A busy master may need longer to tell it why."""
    for timeout in 0.05, 0.5, 5:
        with pytest.raises(ferry.DeadlineExceeded) as raised:
            call(timeout=timeout)
        if re.search(words, str(raised.value)):
            break
    raised.match(words)


@contextmanager
def reserved_port():
    """Stays bound, so that other tests are not given it. Our servers can still listen on it."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield str(reserved.getsockname()[1])


@dataclass
class Pair:
    master: ferry.Master
    a: ferry.Session
    b: ferry.Session

    def cross(self, value, **options):
        sent = self.a.isend("x", value, to="b/0")
        received = self.b.recv("x", source="a/0", **options)
        sent.wait()
        return received


@pytest.fixture
def master_options():
    return {}


@pytest.fixture
def master(master_options):
    with reserved_port() as port, ferry.Master(f"127.0.0.1:{port}", **master_options) as running:
        yield running


@pytest.fixture
def pair(master):
    with (
        ferry.Worker("a/0", master.address, timeout=60) as a,
        ferry.Worker("b/0", master.address, timeout=60) as b,
    ):
        yield Pair(master, a.join("test"), b.join("test"))


@pytest.fixture
def join(master):
    def start(name):
        worker = stack.enter_context(ferry.Worker(name, master.address, timeout=60))
        return stack.enter_context(worker.join("test"))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def free_port():
    with reserved_port() as port:
        yield port


class Programs:
    """Runs Python programs, each of which starts with `import tensorferry as ferry`."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def write(self, source, preamble="import tensorferry as ferry\n"):
        path = self.folder / f"program_{len(list(self.folder.glob('*.py')))}.py"
        path.write_text(preamble + textwrap.dedent(source))
        return path

    def launch(self, *command, env=None):
        pipe = subprocess.PIPE
        env = os.environ | (env or {})
        self.processes.append(
            subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        )
        return self.processes[-1]

    def start(self, source, *arguments, env=None, **options):
        return self.launch(sys.executable, "-u", self.write(source, **options), *arguments, env=env)

    @staticmethod
    def finish(process, quiet=True):
        stdout, stderr = process.communicate(timeout=180)
        assert (process.returncode, stderr if quiet else "") == (0, ""), stderr
        return stdout

    def run(self, source, *arguments, quiet=True, **options):
        return self.finish(self.start(source, *arguments, **options), quiet)


@pytest.fixture
def programs(tmp_path):
    started = Programs(tmp_path)
    yield started
    for process in started.processes:
        with process:
            process.terminate()  # A launcher then ends its ranks.


@pytest.fixture
def isolated():
    """Starts a command in a network with only loopback: launchers listen on every interface."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    return [*unshare, "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh"]
