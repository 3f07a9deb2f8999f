"""A Python process on a host of a Network, which runs what a test tells it."""

import ast
import contextlib
import os
import subprocess
import sys

from machines import PACKAGE_FOLDER

TOKEN = "a-token-for-this-test"
PROGRAM = """
import contextlib, os, resource, socket, sys, time
import numpy as np
import tensorferry as ferry

def pattern(size, seed=0):
    return np.arange(seed, seed + size // 8, dtype=np.int64) * 0x9E3779B97F4A7C1

def start_master(listen, **options):
    global master
    master = ferry.Master(listen, **options)

def join(name, master, **options):
    global worker, session
    worker = ferry.Worker(name, master, timeout=100, transport="tcp", gpus=[], **options)
    session = worker.join("session-name")

def send(to, size, count=1):
    futures = [session.isend("x", pattern(size, seed), to=to) for seed in range(count)]
    for future in futures:
        future.wait()

def receive(source, size, count=1):
    futures = [session.irecv("x", source) for _ in range(count)]
    return all((each.wait() == pattern(size, seed)).all() for seed, each in enumerate(futures))

def keep(**values):
    globals().update(values)

def path(peer):
    return vars(session.path_to(peer))

for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except ferry.Error as error:
        print(repr(f"{error.code}: {error}"), flush=True)
"""


class Remote:
    def __init__(self, commands, network, host, **env):
        clean = {k: v for k, v in os.environ.items() if not k.startswith("TENSORFERRY_")}
        self.process = subprocess.Popen(
            [*network.on(host)["prefix"], sys.executable, "-c", PROGRAM],
            env=clean | {"PYTHONPATH": str(PACKAGE_FOLDER)} | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        commands.processes.append(self.process)

    def begin(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def result(self):
        """The value of what was begun, or the text of its error."""
        return ast.literal_eval(self.process.stdout.readline())

    def __call__(self, expression):
        self.begin(expression)
        return self.result()

    def start_master(self, listen, **options):
        assert self(f"start_master({listen!r}, **{options!r})") is None

    def join(self, name, master, **options):
        error = self(f"join({name!r}, {master!r}, **{options!r})")
        assert error is None, error
        self.name = name

    def path_to(self, other):
        return self(f"path({other.name!r})")

    def count_descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


@contextlib.contextmanager
def transferring(sender, receiver, size, count=1):
    """Checked messages are under way in the block, and must all have arrived after it."""
    sender.begin(f"send({receiver.name!r}, {size}, {count})")
    receiver.begin(f"receive({sender.name!r}, {size}, {count})")
    yield
    results = sender.result(), receiver.result()
    assert results == (None, True), results


def exchange(a, b):
    """Small, mid-sized and large messages take different connections."""
    for sender, receiver in (a, b), (b, a):
        for size in 8, 200_000, 3 << 20:
            with transferring(sender, receiver, size, 2):
                pass


def start_pair(
    commands, network, master, a_options=None, b_options=None, master_options=None, **env
):
    """Workers on hosts 0 and 1, which have not linked yet. The first also has the master."""
    env = {"TENSORFERRY_TOKEN": TOKEN} | env
    a, b = (Remote(commands, network, host, **env) for host in (0, 1))
    a.start_master(master, **master_options or {})
    a.join("worker-a/0", master, **a_options or {})
    b.join("worker-b/0", master, **b_options or {})
    return a, b
