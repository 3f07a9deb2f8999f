"""A master and three workers on separate hosts, with mutual TLS, behind the firewall in deploy/."""

import json

import numpy as np
import pytest
from certificates import make_certificates, tls
from conftest import ROOT, Cluster, eventually, finish
from network import Network, needs_namespaces
from tools import needs

pytestmark = [needs_namespaces, needs("nft")]

RULES = ROOT / "deploy/firewall/tensorferry.nft"
PORTS = "--ports=7430-7469"
MASTER, WORKERS, OUTSIDER = 0, (1, 2, 3), 4


@pytest.fixture(scope="module")
def network():
    with Network(hosts=5) as network:
        cluster = f"cluster={network.address(MASTER)}-{network.address(WORKERS[-1])}"
        # The master's host twice, as after a change to the file.
        for host in MASTER, MASTER, *WORKERS:
            loaded = network.run(host, "nft", "--define", cluster, "--file", RULES)
            assert loaded.returncode == 0, loaded.stderr
        yield network


@pytest.fixture(scope="module")
def trust(tmp_path_factory):
    pem = make_certificates(tmp_path_factory.mktemp("pem"))
    return [*tls(pem, "named"), "--tls-server-name=ferry", "--tls-mutual"]


def start_master(commands, network, trust, **options):
    flags = "--metrics=0.0.0.0", *trust
    listen = f"{network.address(MASTER)}:7420"
    return Cluster(commands, listen, *flags, **options, **network.on(MASTER))


def test_cluster_works_through_the_open_ports(commands, network, trust, tmp_path):
    cluster = start_master(commands, network, trust, heartbeat_misses=100)
    client = "--master", cluster.address, *trust
    workers = [
        cluster.start("worker", f"w/{host}", PORTS, "--metrics=0.0.0.0", *trust, **network.on(host))
        for host in WORKERS
    ]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 3
    names = {f"/job:w/replica:0/task:{host}" for host in WORKERS}

    status = commands.run("status", *client, "--json", **network.on(1))
    assert status.returncode == 0, status.stderr
    assert {worker["name"] for worker in json.loads(status.stdout)["workers"]} == names

    flags = "--pattern=all-pairs", "--op=send,read", "--sizes=1M", "--seconds=0.02", "--repeats=1"
    bench = commands.run("bench", *client, PORTS, "--json", *flags, **network.on(MASTER))
    assert bench.returncode == 0, bench.stderr
    rows = json.loads(bench.stdout)["results"]
    assert len({(row["op"], row["source"], row["destination"]) for row in rows}) == 2 * 6
    assert {(row["transport"], row["verified"]) for row in rows} == {("tcp", True)}

    np.save(tmp_path / "in.npy", np.arange(1 << 21))
    sender = cluster.send(tmp_path / "in.npy", PORTS, *trust, **network.on(1))
    receiver = cluster.recv(tmp_path / "out.npy", PORTS, *trust, **network.on(2))
    assert [(end.returncode, end.stderr) for end in map(finish, (sender, receiver))] == [
        (0, "")
    ] * 2
    assert (tmp_path / "out.npy").read_bytes() == (tmp_path / "in.npy").read_bytes()

    listed = json.loads(network.get(1, f"{network.address(MASTER)}:7421", "/targets")[1])
    assert {group["labels"]["worker"] for group in listed} == names
    for group in listed:
        code, text = network.get(MASTER, group["targets"][0], "/metrics")
        assert (code, f'worker="{group["labels"]["worker"]}"' in text) == (200, True), text

    timeline = tmp_path / "trace.json"
    traced = commands.run("trace", timeline, *client, "--seconds=0.1", **network.on(MASTER))
    assert (traced.returncode, traced.stderr) == (0, "")
    events = json.loads(timeline.read_text())["traceEvents"]
    assert names <= {event["args"]["name"] for event in events if event["name"] == "process_name"}


def test_ports_outside_the_range_are_closed(commands, network, trust, tmp_path):
    cluster = start_master(commands, network, trust)
    np.save(tmp_path / "in.npy", np.arange(8))
    sender = cluster.send(tmp_path / "in.npy", "--timeout=15", *trust, **network.on(1))
    receiver = cluster.recv(tmp_path / "out.npy", "--timeout=15", *trust, **network.on(2))
    for end in finish(sender), finish(receiver):
        assert (end.returncode, "cannot reach" in end.stderr) == (1, True), end.stderr
        assert "no room" not in end.stderr
    assert not (tmp_path / "out.npy").exists()


def test_open_ports_are_closed_to_other_hosts(commands, network, trust):
    start_master(commands, network, trust)
    metrics = f"{network.address(MASTER)}:7421"
    eventually(lambda: network.get(1, metrics, "/healthz")[0] == 200)
    code, cause = network.get(OUTSIDER, metrics, "/healthz", timeout=0.5)
    assert (code, "timed out" in cause) == (None, True), cause
