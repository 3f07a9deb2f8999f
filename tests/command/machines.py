"""Named machines for launchers, which listen on every interface and leave daemons behind.

They are the hosts of a `Network`, inside one PID namespace whose end ends all that runs on them.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import COMMAND, ROOT, finish
from network import Network, run

DEPLOY = ROOT / "deploy"
COMMAND_FOLDER = Path(COMMAND).resolve().parent
PACKAGE_FOLDER = COMMAND_FOLDER.parent / "python"
PATH = f"{COMMAND_FOLDER}:{Path(sys.executable).parent}:{os.environ['PATH']}"
RING = "python3", DEPLOY / "ring.py"

needs_package = pytest.mark.skipif(
    not list(PACKAGE_FOLDER.glob("tensorferry/_core*.so")), reason="needs the built Python package"
)


def ring_lines(text):
    return sorted(line for line in text.splitlines() if line.startswith("ring/"))


RING_ON_TWO_MACHINES = [
    "ring/0 on node0 sent to ring/1 by shm",
    "ring/1 on node0 sent to ring/2 by tcp",
    "ring/2 on node1 sent to ring/3 by shm",
    "ring/3 on node1 sent to ring/0 by tcp",
]


class Machines:
    """node0, node1 and so on. They share `folder`, their home, and each has its own /dev/shm."""

    def __init__(self, folder, count, rails=1):
        self.folder = folder
        self.network = Network(count, rails)
        self.names = [f"node{index}" for index in range(count)]
        self.env = {"PATH": PATH, "PYTHONPATH": str(PACKAGE_FOLDER), "HOME": str(folder)}
        self.env |= {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
        self._processes = []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.network)
            for index in range(len(self.names)):
                self._set_up(index)
            stack.callback(self._reap)
            self._holder = stack.enter_context(self._hold_pid_namespace())
            assert self._holder.stdout.readline()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def door(self, index):
        """A program that runs its arguments on that machine, from any of them."""
        return self.folder / f"on-{self.names[index]}"

    def start(self, index, *command, env=None, **options):
        inside = "nsenter", f"--target={self._holder.pid}", "--mount", f"--wd={self.folder}"
        inside += (f"--pid=/proc/{self._holder.pid}/ns/pid_for_children", self.door(index))
        pipe = subprocess.PIPE
        options = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe} | options
        env = self.env | (env or {})
        self._processes.append(subprocess.Popen([*inside, *command], env=env, text=True, **options))
        return self._processes[-1]

    def run(self, index, *command, **options):
        return finish(self.start(index, *command, **options))

    def output(self, index, *command, **options):
        result = self.run(index, *command, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def _set_up(self, index):
        name, namespace = self.names[index], self.network.hosts[index]
        # As on Debian, a machine's own name is a loopback address.
        known = {other: self.network.address(i) for i, other in enumerate(self.names)}
        known |= {"localhost": "127.0.0.1", name: "127.0.1.1"}
        hosts = self.folder / f"{name}.hosts"
        hosts.write_text("".join(f"{address} {host}\n" for host, address in known.items()))
        if self.network.rails:
            run(f"ip -n {namespace} route add default dev rail0")
        self.door(index).write_text(
            f"""#!/bin/sh
            exec ip netns exec {namespace} unshare --uts sh -ec '
                hostname {name}
                mkdir -p -m 1777 /dev/shm/{name}
                mount --bind /dev/shm/{name} /dev/shm
                mount --bind {hosts} /etc/hosts
                [ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
                exec "$@"' sh "$@"
            """
        )
        self.door(index).chmod(0o755)

    @staticmethod
    def _hold_pid_namespace():
        # The shell reaps orphans until its input closes, as it also does if pytest is killed.
        first = "mount -t tmpfs none /dev/shm && echo && cat; exit"
        command = "unshare", "--pid", "--fork", "--mount-proc", "--", "sh", "-c", first
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def _reap(self):
        for process in self._processes:
            with process:
                process.kill()
