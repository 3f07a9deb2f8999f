"""`bench` across hosts that are network namespaces, and under real launchers."""

import json
import sys

import pytest
from conftest import Cluster, finish
from network import Network, needs_namespaces

pytestmark = needs_namespaces
TOKEN = {"TENSORFERRY_TOKEN": "secret"}


def test_bench_finds_the_throttled_nic_among_four_hosts(commands):
    with Network(hosts=4, rails=2) as network:
        # Far below what the machine can do, so that its load does not matter.
        for host in range(4):
            for rail in range(2):
                network.limit(host, rail, "8mbit" if (host, rail) == (2, 1) else "80mbit")
        cluster = Cluster(commands, f"{network.address(0)}:0", env=TOKEN, **network.on(0))
        workers = [cluster.start("worker", f"w/{i}", env=TOKEN, **network.on(i)) for i in range(4)]
        assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 4
        flags = "--pattern=all-pairs --nic=all --sizes=32K --window=2 --seconds=0.15 --repeats=3"
        bench = "bench", "--master", cluster.address, "--json", "--fail-below=0.4", *flags.split()
        result = commands.run(*bench, env=TOKEN, **network.on(3))

    assert (result.returncode, "6 of 24 measurements are below 0.4" in result.stderr) == (1, True)
    report = json.loads(result.stdout)
    for row in report["results"]:
        throttled = row["interface"] == "rail1" and "2" in (
            row["source"][-1],
            row["destination"][-1],
        )
        assert (row["slow"], row["transport"], row["verified"]) == (throttled, "tcp", True)
        assert row["interface"] == row["source_nic"] == row["destination_nic"]
    assert "every link from and to w/2 rail1 on " in report["findings"][0]


def start_ranks(commands, network, *flags, env=TOKEN):
    shared = env | {"SLURM_NTASKS": "3", "SLURM_STEP_NODELIST": "10.89.0.[1-3]"}
    return [
        commands.start("bench", *flags, env=shared | {"SLURM_PROCID": str(i)}, **network.on(i))
        for i in range(3)
    ]


def test_bench_with_slurms_variables_on_three_hosts(commands):
    with Network(hosts=3) as network:
        for refused in map(finish, start_ranks(commands, network, env={})):
            assert (refused.returncode, "TENSORFERRY_TOKEN" in refused.stderr) == (1, True)
        flags = "--pattern=fan-in", "--op=send,kv", "--sizes=1M", "--seconds=0.05", "--json"
        flags += ("--bind=:7500",)
        first, *others = map(finish, start_ranks(commands, network, *flags))
    assert [(r.returncode, r.stdout, r.stderr) for r in others] == [(0, "", "")] * 2
    assert (first.returncode, first.stderr) == (0, "")
    rows = json.loads(first.stdout)["results"]
    assert [(r["interface"], r["verified"]) for r in rows] == [("rail0", True)] * 4


def test_bench_ranks_do_not_outlive_the_first(commands):
    with Network(hosts=3) as network:
        first, *others = start_ranks(commands, network, "--seconds=1000")
        assert first.stdout.readline().startswith("op ")
        first.kill()
        assert [finish(rank).returncode for rank in others] == [1, 1]


@pytest.mark.parametrize(
    "launcher",
    [
        "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3",
        f"{sys.executable} -m torch.distributed.run --nproc-per-node=3 --no-python",
    ],
    ids=["mpirun", "torchrun"],
)
def test_bench_under_a_launcher(commands, launcher):
    with Network(hosts=1, rails=0) as network:
        prefix = network.on(0)["prefix"] + launcher.split()
        flags = "--pattern=all-to-all", "--sizes=64K", "--seconds=0.05", "--json"
        result = commands.run("bench", *flags, prefix=prefix)
    assert result.returncode == 0, result.stderr
    assert [(r["transport"], r["verified"]) for r in json.loads(result.stdout)["results"]] == [
        ("shm", True)
    ] * 6
