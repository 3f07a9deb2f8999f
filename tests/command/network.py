"""Hosts on a switch, made of network namespaces."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import LONG_WAIT, eventually

GET = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=float(sys.argv[3]))
connection.request("GET", sys.argv[2])
response = connection.getresponse()
print(response.status, response.read().decode(), end="")
"""


def can_make_namespaces():
    if not (shutil.which("ip") and shutil.which("unshare")):
        return False
    trial = ["unshare", "--net", "--mount", "true"]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0


needs_namespaces = pytest.mark.skipif(
    not can_make_namespaces(), reason="needs iproute2 and the right to make namespaces"
)


def run(line):
    return subprocess.check_output(line.split(), text=True)


class Network:
    """Host H has an interface railR with the address 10.89.R.(H+1) for each rail R."""

    def __init__(self, hosts, rails=1):
        self.switch, *self.hosts = (f"ferry-{os.getpid()}-n{i}" for i in range(hosts + 1))
        self.rails = range(rails)

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for name in self.switch, *self.hosts:
            subprocess.run(["ip", "netns", "delete", name], check=False)

    def _build(self):
        for name in self.switch, *self.hosts:
            run(f"ip netns add {name}")
            run(f"ip -n {name} link set lo up")
        for rail in self.rails:
            run(f"ip -n {self.switch} link add bridge{rail} up type bridge")
            for host, name in enumerate(self.hosts):
                port = f"port{host}-{rail}"
                run(f"ip -n {name} link add rail{rail} type veth peer {port} netns {self.switch}")
                run(f"ip -n {name} address add {self.address(host, rail)}/24 dev rail{rail}")
                run(f"ip -n {self.switch} link set {port} master bridge{rail} up")
                run(f"ip -n {name} link set rail{rail} up")
        for name in self.hosts:
            up = f"ip -n {name} -brief link show type veth"
            eventually(lambda up=up: run(up).split().count("UP") == len(self.rails))

    def address(self, host, rail=0):
        return f"10.89.{rail}.{host + 1}"

    def on(self, host):
        """The options that start a command there."""
        return {"prefix": ["ip", "netns", "exec", self.hosts[host]]}

    def run(self, host, *command, **options):
        """Runs any program there."""
        line = [*self.on(host)["prefix"], *map(str, command)]
        return subprocess.run(line, capture_output=True, text=True, timeout=LONG_WAIT, **options)

    def get(self, host, address, path, timeout=LONG_WAIT / 2):
        """The status and body of an HTTP request from there, or None and why there was none."""
        result = self.run(host, sys.executable, "-c", GET, address, path, timeout)
        if result.returncode:
            return None, result.stderr.splitlines()[-1]
        status, body = result.stdout.split(" ", 1)
        return int(status), body

    def limit(self, host, rail, rate):
        """In both directions."""
        for name, device in (self.hosts[host], f"rail{rail}"), (self.switch, f"port{host}-{rail}"):
            run(f"tc -n {name} qdisc replace dev {device} root tbf rate {rate} burst 16k limit 4m")
