"""Workers on separate hosts and in cramped containers, made of Linux namespaces."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import COMMAND, LONG_WAIT, Cluster, eventually, finish
from network import needs_namespaces

pytestmark = needs_namespaces


@pytest.fixture
def hosts():
    """The command prefixes of two hosts, each with an unroutable interface before the real one."""
    names = [f"ferry-{os.getpid()}-{i}" for i in range(2)]

    def ip(line):
        return subprocess.check_output(["ip", *line.split()], text=True)

    try:
        for i, name in enumerate(names):
            ip(f"netns add {name}")
            ip(f"-n {name} link add dead0 type veth peer name dead1")
            ip(f"-n {name} address add 10.88.{i + 1}.1/24 dev dead0")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for i, name in enumerate(names):
            ip(f"-n {name} address add 10.88.0.{i + 1}/24 dev wire")
            for interface in "lo", "dead0", "dead1", "wire":
                ip(f"-n {name} link set {interface} up")
        eventually(lambda: all("state UP" in ip(f"-n {name} link show wire") for name in names))
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_two_hosts_use_tcp_on_the_route_to_the_master(commands, hosts, tmp_path):
    np.save(tmp_path / "in.npy", np.arange(1 << 21))
    cluster = Cluster(commands, "10.88.0.1:0", "--insecure", prefix=hosts[0])
    refused = finish(cluster.start("worker", "c/0", prefix=hosts[1]))
    assert (refused.returncode, "--insecure" in refused.stderr) == (1, True)

    sender = cluster.send(tmp_path / "in.npy", "--insecure", prefix=hosts[0])
    received = finish(cluster.recv(tmp_path / "out.npy", "--insecure", "--json", prefix=hosts[1]))
    assert (finish(sender).returncode, received.returncode) == (0, 0), received
    report = json.loads(received.stdout)
    assert (report["transport"], "namespaces" in report["fallback_reason"]) == ("tcp", True)
    assert (tmp_path / "out.npy").read_bytes() == (tmp_path / "in.npy").read_bytes()


@pytest.mark.parametrize(("asked", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_only_tcp_puts_a_tensor_on_loopback(commands, hosts, tmp_path, asked, used):
    """On a host of its own, where no other test adds to the count."""
    tensor = np.arange(1 << 21)
    np.save(tmp_path / "in.npy", tensor)
    cluster = Cluster(commands, prefix=hosts[0])
    files = tmp_path / "in.npy", tmp_path / "out.npy"
    assert cluster.copy(*files, "--transport", asked, prefix=hosts[0])["transport"] == used
    counts = subprocess.check_output([*hosts[0], "ip", "-json", "-stats", "link", "show", "lo"])
    received = json.loads(counts)[0]["stats64"]["rx"]["bytes"]
    assert (received > tensor.nbytes) == (used == "tcp")


def test_loopback_cluster_stays_on_loopback(commands, hosts):
    cluster = Cluster(commands, prefix=hosts[0])
    refused = finish(cluster.start("worker", "a/0", "--data-interface=wire", prefix=hosts[0]))
    assert (refused.returncode, "--insecure" in refused.stderr) == (1, True)


def bench_after(commands, change):
    """The row of a benchmark in namespaces of its own, and what doctor says there."""
    prefix = ["unshare", "--mount", "--ipc", "sh", "-c", f'{change} && exec "$@"', "sh"]
    result = commands.run(
        "bench", "--op=send", "--sizes=1M", "--seconds=0.02", "--json", prefix=prefix
    )
    (row,) = json.loads(result.stdout)["results"]
    assert row["verified"]
    return row, commands.run("doctor", prefix=prefix).stdout


def test_a_small_dev_shm_does_not_matter(commands):
    row, _ = bench_after(commands, "mount -t tmpfs -o size=4k tmpfs /dev/shm")
    assert row["transport"] == "shm"


def test_too_little_shared_memory_falls_back_and_says_so(commands):
    row, report = bench_after(commands, "echo 65536 >/proc/sys/kernel/shmmax")
    assert row["transport"] != "shm"
    assert "System V shared memory" in row["fallback_reason"]
    assert "raise kernel.shmmax" in report


def test_token_opens_the_network_to_those_who_have_it(commands, hosts):
    env = {"TENSORFERRY_TOKEN": "secret"}
    cluster = Cluster(commands, "10.88.0.1:0", prefix=hosts[0], env=env)
    stranger = finish(cluster.start("worker", "a/0", "--insecure", prefix=hosts[1]))
    assert (stranger.returncode, "needs a token" in stranger.stderr) == (1, True)
    assert cluster.start("worker", "a/0", prefix=hosts[1], env=env).stdout.readline() == "ready\n"


def test_eight_workers_link_up_with_a_containers_dev_shm():
    small = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    command = ["unshare", "--mount", "--ipc", "sh", "-c", small, "sh"]
    scale = [Path(COMMAND).with_name("scale"), "all-to-all", "8", "shm"]
    result = subprocess.run([*command, *scale], capture_output=True, text=True, timeout=LONG_WAIT)
    assert "56 messages of 2 MiB verified" in result.stderr, result
